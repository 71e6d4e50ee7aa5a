import json

import numpy as np
import pytest
import torch

from copt.core.policy import Policy
from copt.errors import InputError
from copt.methods import build_method
from copt.methods.learned_reward import LearnedReward
from copt.spaces import Spaces

SPACES = Spaces(obs_dim=3, low=(0.0, -0.3), high=(100.0, 0.1))
OBS = np.random.default_rng(0).normal(0, 1000, (50, 3))


def scrambled(network):
    generator = torch.Generator().manual_seed(0)
    for weight in network.parameters():
        weight.copy_(torch.randn(weight.shape, generator=generator))
    return network


@pytest.mark.parametrize("method", ["copt-ail", "copt-ail-paper", "csil", "expert-paper"])
def test_a_saved_policy_acts_the_same_and_within_bounds(method, tmp_path):
    policy = scrambled(Policy(build_method(method, {"policy_width": 16}).architecture(SPACES)))
    policy.save(tmp_path)
    actions = Policy.load(tmp_path).act(OBS)
    np.testing.assert_array_equal(actions, policy.act(OBS))
    assert (actions >= np.float32(SPACES.low)).all()
    assert (actions <= np.float32(SPACES.high)).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "policy.safetensors").write_bytes(b"\x80\x04"), "damaged"),
        (lambda path: (path / "policy.json").write_text("[" * 100_000), "damaged"),
        (lambda path: (path / "policy.json").unlink(), "holds no policy.json"),
        (lambda path: edit(path / "policy.json", '"version": 2', '"version": 3'), "upgrade copt"),
        (lambda path: edit(path / "policy.json", '"width": 16', '"width": 1000000'), "do not match"),
    ],
)
def test_a_damaged_policy_is_refused(damage, message, tmp_path):
    Policy(build_method("bc", {"width": 16}).architecture(SPACES)).save(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        Policy.load(tmp_path)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_a_saved_reward_is_the_same_and_never_imports_what_its_file_names(tmp_path):
    reward = scrambled(LearnedReward(build_method("copt-ail", {"width": 16}), SPACES))
    reward.save(tmp_path)
    np.testing.assert_array_equal(LearnedReward.load(tmp_path)(OBS, OBS[:, :2], OBS), reward(OBS, OBS[:, :2], OBS))
    description = json.loads((tmp_path / "reward.json").read_text())
    (tmp_path / "reward.json").write_text(json.dumps(description | {"method": "this:s"}))
    with pytest.raises(InputError, match="If you trust it"):
        LearnedReward.load(tmp_path)
