"""Experiment files and overrides, as people type them."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from copt.errors import InputError
from copt_service.experiment import Experiment, load_experiment, overridden
from copt_service.yaml_input import parse_override, presets

PLAIN = "name: walk\nenv: dm_control/walker-run\nmethod: [copt-ail, bc]\nseeds: [0, 1, 2]\nenv_steps: 50000\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, *overrides):
        (tmp_path / "file.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_experiment(tmp_path / "file.yaml", overrides)

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        *(
            PLAIN.replace("50000", steps)
            for steps in ("5e4", "5E+4", "0.5e5", "50_000", "050000", "50000.0", "'50000'")
        ),
        *(PLAIN.replace("[0, 1, 2]", seeds) for seeds in ("0..2", "0-2", "0, 1, 2", "[0, 1..2]", "\n- 0\n- 1\n- 2")),
        PLAIN.replace("[copt-ail, bc]", "CoPT_AIL, BC").replace("env_steps", "Env-Steps").replace("name", "NAME"),
        PLAIN.replace("\n", "  # why\r\n"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n{PLAIN}resources:\nhyperparameters:\ndemos:\nevaluation: {{every: auto}}\n...\n",
        '{"name": "walk", "env": "dm_control/walker-run", "method": ["copt-ail", "bc"], "seeds": [0, 1, 2]}',
    ],
)
def test_other_spellings_mean_the_same(load, text):
    experiment = load(text)
    assert experiment == load(PLAIN)
    assert (experiment.env_steps, experiment.seeds, experiment.method) == (50000, [0, 1, 2], ["copt-ail", "bc"])


def test_hyperparameters_are_numbers_however_they_are_written(load):
    experiment = load(PLAIN + "hyperparameters: {Actor-Rate: 3e-4, CoPT-AIL: {pretrain_steps: 4e3}}")
    assert json.dumps(experiment.hyperparameters) == '{"actor_rate": 0.0003, "copt-ail": {"pretrain_steps": 4000}}'


@pytest.mark.parametrize("demos", ["[a.npz, '{task}/b.npz']", "a.npz, {task}/b.npz", "{path: [a.npz, '{task}/b.npz']}"])
def test_several_files_and_a_starting_policy_count_from_the_file(load, tmp_path, demos):
    (task,) = load(f"{PLAIN}demos: {demos}\ninit: old/{{task}}").each_task()
    assert task.demos.path == [str(tmp_path / "a.npz"), str(tmp_path / "walker-run/b.npz")]
    assert task.init == str(tmp_path / "old/walker-run")


def test_a_comma_in_one_path_does_not_split_it(load, tmp_path):
    (tmp_path / "v1.0,final.npz").touch()
    for name in ("v1.0,final.npz", "slow,fast/{task}.npz"):
        assert load(f"{PLAIN}demos: {name}").demos.path == str(tmp_path / name)


BOMB = "a0: &a0 [x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "env_step: 1", "Did you mean 'env_steps'"),
        (PLAIN + "runners: 2", "or 'resources.runners'"),
        (PLAIN + "resources: {runers: 2}", "resources: Unknown key 'runers'. Did you mean 'runners'"),
        (PLAIN + "demos: {path: a.csv, delimeter: ';'}", "Did you mean 'delimiter'"),
        (PLAIN + "demos: {path: a.csv, action_offset: late}", "action_offset"),
        (PLAIN + "demos: {path: a.csv, expert: {env_steps: 1}}", "not both"),
        (PLAIN + "tasks: {walker-rnu: {env_steps: 1}}", "Did you mean 'walker-run'"),
        (PLAIN + "seeds: [3]", "line 6: 'seeds' is given twice"),
        (PLAIN + "Seeds: [3]", "'Seeds' is given twice"),
        (PLAIN + "resources:\n\trunners: 2", "spaces, not tabs"),
        (PLAIN + "resources: 4", "resources: expected indented"),
        (PLAIN + "resources: {gpus: 2}", "resources.learners"),
        (PLAIN + "resources: {cpus: .nan}", "resources.cpus"),
        (PLAIN + "search: {algorithm: grid, space: {tau: {uniform: [0, 1]}}}", "list of values for tau"),
        (PLAIN + "search: {space: {tau: {log_uniform: [0, 1]}}}", "above 0"),
        *((PLAIN.replace("50000", steps), "env_steps") for steps in ("50,000", "50k", "yes", "-1", "2.5", "1:30")),
        (PLAIN.replace("[0, 1, 2]", "[0, 0]"), "listed twice"),
        (PLAIN.replace("[0, 1, 2]", "0..9999999999"), "fewer than"),
        (PLAIN.replace("dm_control/walker-run", "[a/x, b/x]"), "give it a `name`"),
        (PLAIN.replace("dm_control/walker-run", "[a/Arm, b/arm]"), "apart from letter case"),
        (PLAIN + "demos: [a.csv, {path: b.csv}]", "Read options go beside"),
        (PLAIN + "demos: [a.csv, a.csv]", "listed twice"),
        (PLAIN + "stop: {success_rate: 90}", "stop.success_rate"),
        (PLAIN + "stop: {}", "one of success_rate and score"),
        ("name: x", "env: this key is required"),
        ("", "key: value"),
        ("env:CartPole-v1", "space after each colon"),
        ("name: caf\xe9".encode("latin-1"), "UTF-8"),
        ("env: !!python/object/apply:os.getcwd []", "could not determine a constructor"),
        ("env: &loop [*loop]", "20 levels"),
        pytest.param(BOMB, "20,000 values", id="alias bomb"),
        pytest.param(CHAIN, "20 levels", id="alias chain"),
        pytest.param("env: " + "[" * 100_000, "20 levels", id="nesting"),
        pytest.param("#" * 300_000, "256 KiB", id="size"),
    ],
)
def test_mistakes_are_refused_with_their_cause(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_overrides_reach_into_shorthands(load):
    experiment = load(
        PLAIN + "demos: a.csv", "env.action_repeat=2", "demos.obs=x,y", "Seeds=4", "search.space.tau=0.1,2e-1"
    )
    assert (experiment.env[0].spec.action_repeat, experiment.seeds) == (2, [4])
    assert experiment.demos.read_options().obs == ("x", "y")
    assert experiment.search.space["tau"].choice == [0.1, 0.2]


def test_paths_count_from_the_file_or_for_an_override_from_here(load, tmp_path):
    text = "env: [mine:Maze, Pendulum-v1]\ndemos: data/{task}.npz"
    (tmp_path / "mine.py").touch()
    assert load(text).each_task()[0].demos.path == str(tmp_path / "data/Maze.npz")
    assert load(text, "demos={task}.npz").each_task()[1].demos.path == str(Path.cwd() / "Pendulum-v1.npz")
    assert load(text).code == str(tmp_path)


PER_TASK = """
env: [dm_control/walker-run, dm_control/finger-spin]
demos: {expert: {env_steps: 9}}
num_demos: 5
tasks:
  Finger-Spin: {env_steps: 7, num_demos: [1, 2], demos: null}
"""


def test_a_task_has_its_own_values_until_an_override_sets_all(load):
    walker, finger = load(PER_TASK).each_task()
    assert (walker.env_steps, walker.num_demos, walker.demos.expert.env_steps) == (50000, [5], 9)
    assert (finger.env_steps, finger.num_demos, finger.demos.expert) == (7, [1, 2], None)
    assert [task.env_steps for task in load(PER_TASK, "env_steps=3").each_task()] == [3, 3]
    assert load(PER_TASK, "env=dm_control/walker-run").tasks == {}


def test_an_experiment_survives_being_stored(load):
    experiment = load(PER_TASK + "  walker-run: {env_steps: 1}\nstack: 1\nsearch: {space: {tau: [0.1]}, asha: true}")
    stored = json.loads(experiment.model_dump_json())
    assert Experiment.model_validate(stored) == overridden(stored, []) == experiment
    assert type(experiment.stack) is int


@given(st.text(min_size=1, max_size=30))
def test_any_name_stays_text(name):
    assert parse_override(f"name={name}") == (["name"], name)


@pytest.mark.parametrize("text", ["a'; rm -rf $HOME #", "x: y", "*z", "{task}.npz", "!!binary abc", "s3://b/k"])
def test_values_with_quotes_or_shell_characters_stay_text(text):
    assert parse_override(f"demos={text}")[1] == text


KEYS = st.sampled_from([*Experiment.model_fields, "id", "path", "space", "expert", "uniform", "cpus", "bc", "x"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.integers(), inner, max_size=3),
)


@given(st.dictionaries(KEYS, VALUES, max_size=2), st.lists(KEYS, min_size=1, max_size=3), st.text(max_size=8))
def test_any_document_is_an_experiment_or_an_input_error(document, keys, value):
    try:
        experiment = overridden({"env": "a"} | document, [f"{'.'.join(keys)}={value}"])
    except InputError as error:
        assert str(error)
    else:
        assert experiment.each_task()


def test_a_misspelt_preset_gets_a_suggestion():
    assert "quickstart" in presets()
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_experiment("quikstart")


@pytest.mark.parametrize(
    ("overrides", "stop"),
    [
        (["seeds=0..4"], {"score": 0.95}),
        (["stop.success_rate=0.5"], {"success_rate": 0.5}),
        *(([change], None) for change in ("demos=no-rewards.npz", "env.max_episode_steps=9", "env_steps=90000")),
    ],
)
def test_a_presets_target_holds_only_for_its_own_task_and_budget(overrides, stop):
    assert load_experiment("quickstart", overrides).stop_rule == stop
