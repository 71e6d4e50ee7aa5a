"""Against what release 0.1.0 computed and stored."""

import json

import numpy as np
import pytest
import torch
from fixed_rounds import ANSWERS, summary, trained
from reach_task import reach, reach_demos
from toy_tasks import finish, tiny_plan

from copt import LearnedReward, Policy, migrations
from copt.export import to_onnx
from copt.local import trainer_for
from copt.methods import build_method

FOLDER = ANSWERS.parent
OUTPUTS = np.load(FOLDER / "answers.npz")
UPDATES = json.loads(ANSWERS.read_text())


@pytest.mark.parametrize("case", UPDATES)
def test_updates_on_flat_observations_are_the_releases(case):
    assert summary(trained(case)) == pytest.approx(UPDATES[case], abs=2e-3)


def test_a_policy_and_reward_for_dict_observations_give_the_same_outputs(tmp_path):
    obs, action, next_obs = reach_demos(2).transitions()[:3]
    Policy.load(FOLDER).save(tmp_path)
    LearnedReward.load(FOLDER).save(tmp_path)
    for folder in FOLDER, tmp_path:
        policy, named = Policy.load(folder), {"pusher": obs[:, 2:], "goal": obs[:, :2]}
        for given in obs, named:
            np.testing.assert_allclose(policy.act(given), OUTPUTS["action"], atol=1e-4)
        np.testing.assert_allclose(policy.act({k: v[0] for k, v in named.items()}), OUTPUTS["action"][0], atol=1e-4)
        np.testing.assert_allclose(LearnedReward.load(folder)(obs, action, next_obs), OUTPUTS["reward"], atol=1e-5)


def test_a_secret_that_a_policy_holds_is_neither_saved_again_nor_exported(tmp_path):
    assert "made-up-key" in (FOLDER / "policy.json").read_text()
    Policy.load(FOLDER).save(tmp_path)
    assert b"made-up-key" not in (tmp_path / "policy.json").read_bytes() + to_onnx(Policy.load(FOLDER))


def test_a_checkpoint_with_terminations_and_a_wrapped_replay_resumes():
    settings = json.loads((FOLDER / "reward.json").read_text())["settings"]
    method = build_method("copt-ail", migrations.hyperparameters(settings))
    trainer = trainer_for(tiny_plan([method], spec=reach(), demos=reach_demos(), env_steps=240))
    trainer.load_snapshot((FOLDER / "snapshot.ckpt").read_bytes())
    obs = reach_demos(2).transitions().obs
    np.testing.assert_allclose(trainer.policy().act(obs), OUTPUTS["action"], atol=1e-4)

    replay = trainer.learner.replay
    held = replay.rings[0].written - replay.rings[0].first
    ring = replay[replay.policy_index((torch.arange(held)[None] + 0.5) / held)]
    assert held >= 148 and (ring.obs[..., -1] > 0).any()  # a loop may have outlived its termination
    for name in "obs", "action", "next_obs":
        np.testing.assert_allclose(getattr(ring, name)[0], OUTPUTS[f"ring_{name}"][-held:], atol=1e-5)
    assert [point["env_steps"] for point in finish(trainer).evaluations[0]] == [0, 80, 160, 240]
    assert trainer.errors == [None]
