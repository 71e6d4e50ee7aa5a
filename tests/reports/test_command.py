import csv
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from benchmarks.report import made_up_runs
from copt.errors import InputError
from copt_service.cli import main
from copt_service.reports import sources, write_report
from copt_service.reports.contents import Chart, contents
from copt_service.reports.figures.layout import theme
from copt_service.reports.sources import ExperimentResults, read_results
from copt_service.tracking import Tracker, open_client

HOSTILE = ["<script>alert(1)</script>", r"_$\frac{$ 50%", "=HYPERLINK(1)"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


def figure(runs, name):
    _, sections = contents([ExperimentResults(runs=runs)])
    with theme():
        return next(i for items in sections.values() for i in items if isinstance(i, Chart) and i.name == name).draw()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """A sweep over two tasks, with hostile names everywhere and a failed run."""
    folder = tmp_path_factory.mktemp("report")
    runs = made_up_runs([HOSTILE[1], "b"], HOSTILE, 2, [{HOSTILE[0]: value} for value in HOSTILE[1:]])
    runs[0] |= {"status": "failed", "error": "<img src=x onerror=alert(1)>"}
    (folder / "results.json").write_text(
        json.dumps({"name": HOSTILE[0], "selected_by_true_return": True, "runs": runs})
    )
    assert main(["report", str(folder)]) == 0
    return folder / "report"


def test_every_figure_and_table_is_written_in_each_form(report):
    def names(suffix):
        return {path.stem for path in (report / "report_files").glob(f"*.{suffix}")}

    by_task = {"curves-steps", "curves-minutes", "final-returns", "steps-to-expert", "minutes-to-expert"}
    diagnostics = {"policy-reward", "state-distance", "held-out-action-error", "reward-against-return"}
    assert names("png") == names("pdf") == by_task | diagnostics | {"iqm", "profiles", "improvement", "sweep"}
    assert names("csv") == names("md") == names("tex") > {"final-scores", "time-to-expert", "unfinished", "diagnostics"}


def test_nothing_is_cut_off_at_the_edge_of_a_figure(report):
    for path in (report / "report_files").glob("*.png"):
        image = Image.open(path).convert("L")
        left, top, right, bottom = image.point(lambda grey: 255 - grey).getbbox()
        assert min(left, top, image.width - right, image.height - bottom) > 0, path.name


def test_the_page_is_self_contained_and_names_stay_text(report):
    page = Page(report / "report.html")
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    assert page.tags.isdisjoint({"script", "iframe"})
    assert all(text in page.text for text in (*HOSTILE, "<img src=x onerror=alert(1)>", "1 failed", "not reward-free"))


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler")
def test_names_stay_text_in_figures(report):
    text = subprocess.check_output(["pdftotext", report / "report_files" / "curves-steps.pdf", "-"], text=True)
    assert all(name in text for name in HOSTILE)


def test_curves_show_the_mean_the_expert_bc_and_a_failed_run(run):
    failed = run(seed=2, status="failed", curve=[(0, 1), (300, 2)])
    bc = run("bc", final=7, env_steps=0, curve=[(0, 7)])
    (ax,) = figure([run(final=40), run(seed=1), failed, bc], "curves-steps").axes
    cut_short, mean, level, expert = ax.lines
    assert (list(mean.get_xdata()), list(mean.get_ydata())) == ([0, 500, 1000], [0, 30, 60])
    assert (list(cut_short.get_xdata()), cut_short.get_marker()) == ([0, 300], "x")
    assert (set(level.get_ydata()), set(expert.get_ydata())) == ({7}, {100})
    assert len(ax.collections) == 1  # BC has one seed, so no band


def test_runs_that_never_got_there_are_counted_in_the_figure(run):
    (ax,) = figure([run(final=95), run(seed=1), run(seed=2)], "minutes-to-expert").axes
    assert (list(ax.lines[0].get_xdata()), [text.get_text() for text in ax.texts]) == ([2], ["2/3"])


def test_sweep_joins_the_means_on_a_logarithmic_axis(run):
    runs = [run(seed=s, final=f + s * 20, settings={"lr": lr}) for lr, f in [(1e-4, 10), (1e-2, 50)] for s in (0, 1)]
    (ax,) = figure(runs, "sweep").axes
    assert (ax.get_xscale(), list(ax.lines[-1].get_ydata())) == ("log", pytest.approx([0.2, 0.6]))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"status": "pending", "curve": [], "mean_return": None}, "1 pending"),
        ({"expert_return": None, "wall_curve": []}, "No scores for task"),
        ({"expert_return": -150, "mean_return": 1e300, "curve": [(0, -900), (5, None)]}, "negative on task"),
    ],
)
def test_scant_results_still_give_a_report(run, folder, tmp_path, changes, words):
    stale = tmp_path / "r_files" / "sweep.png"
    stale.parent.mkdir()
    stale.touch()
    assert main(["report", str(folder([run(**changes)]) / "results.json"), "--out", str(tmp_path / "r.html")]) == 0
    assert words in Page(tmp_path / "r.html").text
    assert not stale.exists()


def test_mlflow_and_folders_combine_and_can_be_filtered(run, folder, tmp_path, capsys):
    uri, name = f"sqlite:///{tmp_path}/mlflow.db", 'it\'s "ours"'
    client = open_client(uri)
    tracker = Tracker(tmp_path / "sent", name, uri)
    tracker.start("experiment", "sent")
    tracker.start("child", "child", parent="experiment")
    tracker.artifact("experiment", folder([run(final=10), run("dac")], "a") / "results.json")
    assert tracker.close()
    client.create_run(client.get_experiment_by_name(name).experiment_id, None, {"copt.key": "experiment"}, "unsent")
    local, out = str(folder([run(seed=1, final=30)], "b")), str(tmp_path / "r.html")
    assert main(["report", local, local, "--mlflow", name, "--tracking-uri", uri, "--method", "ail", "--out", out]) == 0
    (row,) = rows(tmp_path / "r_files" / "final-scores.csv")
    assert (row["Runs"], row["Return"]) == ("2 finished", "20.0")
    assert "The MLflow run unsent has no results.json" in Page(tmp_path / "r.html").text
    assert main(["report", "--mlflow", "its ours", "--tracking-uri", uri]) == 2
    assert "Did you mean" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a result folder"),
        (["absent"], "There is no absent"),
        (["empty"], "no runs"),
        (["good", "--out", "r.pdf"], "one HTML page"),
        (["good", "--out", "good/results.json/r.html"], "Cannot create"),
        (["good", "--method", "aill"], "Did you mean 'ail'"),
        (["--mlflow", "x", "--tracking-uri", "sqlite:///absent.db"], "no MLflow store"),
    ],
)
def test_bad_arguments_are_refused(run, folder, tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(folder([run()], "good").parent)
    folder([], "empty")
    assert main(["report", *words]) == 2
    assert message in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "good"]


@pytest.mark.parametrize(
    "content",
    [b"", b'{"runs": [{"env"', b"[" * 100_000, b"\xff\xfe", b'{"version": 3, "runs": []}', b'{"runs": [{}]}'],
    ids=["empty", "cut short", "deep", "binary", "newer", "no keys"],
)
def test_a_damaged_file_is_refused(tmp_path, content):
    (tmp_path / "results.json").write_bytes(content)
    with pytest.raises(InputError, match="results file"):
        read_results(tmp_path)


def test_a_file_past_the_limit_is_refused(run, folder, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="the most that a report reads"):
        read_results(folder([run()]))


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(key=st.sampled_from(list(sources.RunResult.model_fields)), value=values)
def test_any_value_in_a_results_file_is_counted_or_refused(run, folder, key, value):
    path = folder([run(seed=-7), run().model_dump(mode="json") | {key: value}])
    try:
        results = read_results(path)
    except InputError as error:
        assert key in str(error)
    else:
        assert len(contents([results])[1]["Runs"][-1].lines) == 3


def test_sweep_draws_no_mean_over_different_budgets(run):
    runs = [run(budget=budget, settings={"lr": lr}) for lr in (1, 2) for budget in (1000, 2000)]
    (ax,) = figure(runs, "sweep").axes
    assert [line.get_linestyle() for line in ax.lines] == ["None"]


def test_a_large_report_drawn_by_several_processes_is_the_same_page(run, folder, tmp_path):
    source = folder([run(seed=seed, final=seed, expert_return=None, wall_curve=[]) for seed in range(50)])
    subprocess.run([sys.executable, "-m", "copt_service", "report", source], check=True, capture_output=True)
    alone = write_report([source], tmp_path / "report.html")
    assert (source / "report" / "report.html").read_bytes() == alone.read_bytes()
