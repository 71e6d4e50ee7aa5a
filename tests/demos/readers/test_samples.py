"""Real files, against the figures published with them."""

import numpy as np
import pytest

from copt.demos.readers import read_demos


@pytest.mark.parametrize(
    ("name", "format", "episodes", "steps", "transitions", "dims", "terminations", "mean_return"),
    [
        ("samples/imitation_pendulum.npz", "imitation", 56, 11200, 11200, (3, 1), 0, -189.40),
        ("samples/cs285_hopper.pkl", "episodes", 2, 2000, 2000, (11, 3), 0, 3717.51),
        ("samples/rllib_cartpole.json", "rllib", 21, 4137, 4137, (4, 1), 1, 197.0),
        ("samples/d4rl_maze2d_umaze.hdf5", "d4rl", 137, 10000, 9863, (4, 2), 0, 0.0),
        ("samples/cartpole_log.csv", "csv", 100, 5000, 4900, (4, 1), 0, None),
        ("samples/lerobot_pusht", "lerobot", 1, 161, 160, (2, 2), 0, 22.74),
        ("demos/walker-run.npz", "npz", 10, 10000, 10000, (24, 6), 0, 781.63),
    ],
)
def test_counts(shared, name, format, episodes, steps, transitions, dims, terminations, mean_return):
    demos = read_demos(shared / name)
    assert (demos.format, len(demos.episodes), len(demos.episodes.action)) == (format, episodes, steps)
    assert len(demos.transitions().obs) == demos.num_transitions == transitions
    assert (demos.obs_dim, demos.action_dim) == dims
    assert demos.likely_terminated().sum() == terminations
    assert demos.mean_return == pytest.approx(mean_return, abs=0.006)


def test_the_maze_keeps_its_tail_and_its_one_step_segments(shared):
    steps = read_demos(shared / "samples/d4rl_maze2d_umaze.hdf5").episodes.steps
    assert (steps[-1], (steps == 1).sum(), steps.max()) == (159, 19, 187)


def test_every_pendulum_transition_obeys_the_pendulum(shared):
    obs, action, next_obs, *_ = read_demos(shared / "samples/imitation_pendulum.npz").transitions()
    velocity = np.clip(obs[:, 2] + 0.05 * (15 * obs[:, 1] + 3 * action[:, 0]), -8, 8)
    np.testing.assert_allclose(next_obs[:, 2], velocity, atol=1e-5)
