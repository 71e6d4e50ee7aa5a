"""Default settings on other people's demonstrations and on tasks outside the benchmark. Minutes each."""

import numpy as np
import pytest

from copt.demos.record import record_demos
from copt.envs import EnvSpec
from copt.local import train

pytestmark = pytest.mark.slow


def last_return(env, demos, env_steps):
    trainer = train(env, demos, env_steps=env_steps, eval_every=env_steps, device="cpu")
    mean_return = trainer.evaluations[0][-1]["mean_return"]
    print(f"{env}: {mean_return:.1f} after {env_steps} steps")
    return mean_return


@pytest.mark.parametrize(
    ("env", "sample", "env_steps", "least"),
    [
        ("CartPole-v1", "rllib_cartpole.json", 10_000, 475),
        ("Pendulum-v1", "imitation_pendulum.npz", 10_000, -250),
        ("Hopper-v4", "cs285_hopper.pkl", 50_000, 0.8 * 3717.5),
    ],
)
def test_real_samples_are_imitated(shared, env, sample, env_steps, least):
    assert last_return(env, shared / "samples" / sample, env_steps) >= least


def test_the_mountain_car_reaches_its_goal_and_does_not_linger():
    """The goal pays 100 and a step at full throttle costs 0.1, so a return of 90 allows about 100 steps."""
    spec = EnvSpec("MountainCarContinuous-v0")
    demos = record_demos(lambda obs: np.where(obs[:, 1:] > 0, 1, -1).astype(np.float32), spec, 10, 0)
    trainer = train(spec, demos, env_steps=15_000, eval_every=15_000, device="cpu")
    print(f"{spec.id}: {trainer.evaluations[0][-1]['mean_return']:.1f}, {trainer.eval_steps / 20} steps an episode")
    assert trainer.evaluations[0][-1]["mean_return"] > 90
    assert trainer.eval_steps / 20 < 1.5 * demos.num_transitions / 10
