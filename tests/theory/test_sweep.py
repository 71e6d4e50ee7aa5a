import json

import pytest

from copt.exact import benchmarks
from copt.exact.files import save_mdp
from copt.exact.settings import Tabular
from copt.exact.tabular import run_tabular
from copt_service.cli import main
from copt_service.theory.curves import Curve, log_log_slope
from copt_service.theory.plot import plot
from copt_service.theory.sweep import load_sweep
from copt_service.tracking import open_client
from copt_service.yaml_input import presets


@pytest.mark.parametrize("name", presets("theory"))
def test_every_preset_loads(name):
    sweep = load_sweep(name, ["draws=2"])
    assert sweep.name == name
    assert {study.settings.draws for study in sweep.studies} == {2}
    assert [getattr(study.settings, sweep.x) for study in sweep.studies] == [point[sweep.x] for point in sweep.points]


def test_the_slope_of_a_power_law_is_its_exponent_whatever_has_no_logarithm():
    assert log_log_slope([1, 4, 100, 200, 300], [3, 1.5, 0.3, -0.1, None]) == (pytest.approx(-0.5), 2)
    assert log_log_slope([1, 2], [1, 0]) == (None, 1)


@pytest.mark.filterwarnings("error")
def test_curves_without_positive_means_or_errors_still_plot(tmp_path):
    curves = [
        Curve("gap", "ogapi", {"mdp": "$a^$.npz"}, [1, 2], [-1, None], [None, None], None, 2),
        Curve("gap", "ogapi", {"mdp": "lock"}, [1, 2], [1, 0], [None, None], None, 1),
    ]
    plot(curves, "iterations", tmp_path / "gap.png")
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")


def test_a_sweep_goes_through_tune_into_mlflow_and_outlives_a_failed_point(tmp_path, monkeypatch, capsys):
    from copt_service.theory import trials

    for name in ("mine", "gone"):
        save_mdp(benchmarks.cliff(), tmp_path / f"{name}.npz")
    file = tmp_path / "mine.yaml"
    file.write_text("algorithm: tabular\nmdp: [gone.npz, mine.npz]\nx: demos\ndemos: [10, 1000]\n")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{tmp_path}/mlflow.db")
    connect = trials.connect
    monkeypatch.setattr(trials, "connect", lambda: (tmp_path / "gone.npz").unlink() or connect(num_cpus=1))

    assert main(["theory", "sweep", str(file), "--out", str(tmp_path / "out"), "draws=4", "--json"]) == 1

    results = json.loads(capsys.readouterr().out)
    assert results == json.loads((tmp_path / "out" / "results.json").read_text())
    assert [point["status"] for point in results["points"]] == ["failed", "failed", "finished", "finished"]
    assert "Cannot read" in results["points"][0]["error"]
    few, many = (run_tabular(benchmarks.cliff(), Tabular(demos=n, draws=4)).summary()["gap"] for n in (10, 1000))
    curve = next(curve for curve in results["curves"] if curve["algorithm"] == "bc")
    assert curve["mean"] == pytest.approx([few["bc"], many["bc"]])

    client = open_client(uri)
    parent, child = (client.get_run(run["mlflow_run_id"]) for run in (results, results["points"][-1]))
    assert (child.info.status, child.data.params["demos"]) == ("FINISHED", "1000")
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert child.data.metrics["gap/copt"] == pytest.approx(many["copt"])
    assert child.data.metrics["bound/gap/copt/Theorem-1"] > 10
    assert parent.data.metrics["slope/gap/bc/mine.npz"] == pytest.approx(curve["slope"])
    assert {artifact.path for artifact in client.list_artifacts(parent.info.run_id)} == {"gap.png", "results.json"}
