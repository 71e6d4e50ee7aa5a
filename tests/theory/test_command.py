import json
import subprocess
import sys
from dataclasses import replace

import gymnasium
import numpy as np
import pytest

from copt.exact import benchmarks
from copt.exact.files import save_mdp
from copt_service.cli import main
from copt_service.theory.toy_text import toy_text


def document(capsys, *words):
    assert main(["theory", *words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_tabular_prints_the_four_gaps_without_ray_torch_or_gymnasium():
    code = """if True:
        import sys
        from copt_service.cli import main
        main("theory tabular --mdp cliff --demos 100 --iterations 5 --draws 100 --json".split())
        assert not {"ray", "torch", "gymnasium", "mlflow"} & set(sys.modules)"""
    gap = json.loads(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout)["gap"]
    assert sorted(gap, key=gap.get) == ["copt", "policy-pretrained", "bc", "oal"]


@pytest.mark.parametrize(("algorithm", "name"), [("tabular", "grid"), ("ogapi", "lock"), ("pgapi", "shortcut")])
def test_a_file_gives_what_its_benchmark_gives(algorithm, name, tmp_path, capsys):
    save_mdp(benchmarks.BENCHMARKS[name](), tmp_path / "mine.npz")
    options = ["--iterations", "4", "--draws", "3", "--temperature", "0.5"]
    named, read = (document(capsys, algorithm, "--mdp", mdp, *options) for mdp in (name, str(tmp_path / "mine.npz")))
    assert read["gap"] == pytest.approx(named["gap"])
    assert read["constants"]["temperature"] == 0.5


def test_the_tables_flag_vacuous_bounds(capsys):
    assert main(["theory", "tabular", "--mdp", "cliff", "--control", "--step-size", "0.1"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("best-response", "concentrability", "VACUOUS", "step_size 0.1"))


@pytest.mark.parametrize("algorithm", ["tabular", "ogapi", "pgapi"])
def test_toy_text_runs_with_its_arguments(algorithm, capsys):
    lake = ["--mdp", "FrozenLake-v1", "--env-kwargs", '{"desc": ["SF", "HG"], "is_slippery": false}', "--horizon", "2"]
    constants = document(capsys, algorithm, *lake, "--iterations", "3", "--draws", "2")["constants"]
    assert (constants["states"], constants["uniform_value"]) == (5, pytest.approx(1 / 16))


@pytest.mark.parametrize(("env_id", "low", "high"), [("FrozenLake-v1", 0, 1), ("CliffWalking-v1", -100, 0)])
def test_toy_text_values_agree_with_the_simulator(env_id, low, high):
    mdp, env = toy_text(env_id, horizon=20), gymnasium.make(env_id, max_episode_steps=20)
    policy = replace(mdp, temperature=1e-3).soft_q.argmax(-1) if low == 0 else np.ones(mdp.shape[:2], int)
    returns = np.zeros(600)
    for episode in range(len(returns)):
        state, _ = env.reset(seed=episode)
        for h in range(20):
            state, reward, terminated, _, _ = env.step(policy[h, state])
            returns[episode] += reward
            if terminated:
                break
    exact = mdp.value(np.eye(4)[policy]) * (high - low) + 20 * low
    assert exact == pytest.approx(returns.mean(), abs=4 * returns.std() / np.sqrt(len(returns)) + 1e-9)
    assert returns.any()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tabular --mdp clif", "Did you mean 'cliff'"),
        ("tabular --mdp CartPole-v1", "Unknown MDP"),
        ("tabular --mdp Blackjack-v1", "no table"),
        ("tabular --mdp missing.npz", "Cannot read missing.npz"),
        ("tabular --mdp grid --states 5", "no setting states"),
        ("tabular --mdp cliff --demos many", "demos must be a whole number"),
        ("tabular --mdp random --states 100000", "the limit is"),
        ("tabular --mdp linear-mixture", "rewards in [0, 1]"),
        ("tabular --mdp FrozenLake-v1 --env-kwargs slippery", "must be a mapping"),
        ('tabular --mdp FrozenLake-v1 --env-kwargs {"slip":1}', "Cannot make FrozenLake-v1"),
        ("ogapi --mdp FrozenLake-v1", "smaller MDP or horizon"),
        ("sweep tabular-demo", "Did you mean 'tabular-demos'"),
        ("sweep tabular-demos demo=3", "Did you mean 'demos'"),
        ("sweep tabular-demos demos=3", "two or more positive numbers"),
        ("sweep tabular-demos demos=[3,3]", "listed twice"),
        ("sweep tabular-demos y=gaps", "Did you mean 'gap'"),
        ("sweep tabular-demos mdp=cliff,gird", "Did you mean 'grid'"),
        ("sweep tabular-demos algorithm=opagi", "Unknown algorithm"),
        ("sweep tabular-demos seed=[1,2,3,4,5] smoothing=[1,2,3]", "270 points"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["theory", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())
