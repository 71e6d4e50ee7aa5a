import numpy as np
import pytest

from copt.cache import cache_dir
from copt.demos.check import check_demos, prepare_demos
from copt.demos.experts import TASKS, load_expert
from copt.envs import EnvSpec
from copt.errors import InputError


@pytest.mark.parametrize("task", TASKS)
def test_an_expert_takes_the_benchmark_s_actions(shared, task):
    with np.load(shared / "demos" / f"{task}.npz") as recorded:
        np.testing.assert_allclose(
            load_expert(task)(recorded["observations"][0, :-1]), recorded["actions"][0], atol=1e-4
        )


def test_bundled_demonstrations_are_expert_and_recorded_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    spec = EnvSpec("dm_control/cartpole-swingup")
    demos, _ = prepare_demos(None, spec, count=3)
    assert len(demos.episodes) == 10 and demos.mean_return > 850 and check_demos(demos, spec).ok

    [cached] = cache_dir("demos").iterdir()
    written = cached.stat().st_mtime_ns
    assert prepare_demos(None, spec)[0].digest() == demos.digest() and cached.stat().st_mtime_ns == written
    cached.write_bytes(b"damaged")
    assert prepare_demos(None, spec)[0].digest() == demos.digest()


def test_bundled_demonstrations_follow_the_spec():
    spec = EnvSpec(
        "dm_control/cartpole-swingup", action_repeat=2, obs_keys=("velocity", "position"), max_episode_steps=9
    )
    demos, _ = prepare_demos(None, spec, count=12)
    assert list(demos.episodes.steps) == [9] * 12 and check_demos(demos, spec).ok


def test_a_task_without_an_expert_asks_for_a_file():
    with pytest.raises(InputError, match="`demos` must name a file"):
        prepare_demos(None, EnvSpec("dm_control/walker-run"))
    with pytest.raises(InputError, match="Did you mean 'cartpole-swingup'"):
        prepare_demos(None, EnvSpec("dm_control/cartpole-swingpu"))
