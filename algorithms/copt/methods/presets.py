"""Groups of settings that several methods share."""

from typing import Any

SMALL: dict[str, Any] = {
    "width": 128,
    "batch_size": 128,
    "updates_per_step": 1.0,
    "round_steps": 100,
    "camera_width": 16,
    "camera_batch": 32,
}
"""What `size: small`, the default on a CPU, changes in every method that is not a published form."""

PUBLISHED: dict[str, Any] = {
    "task": "gait",
    "policy_head": "squashed",
    "layer_norm": False,
    "orthogonal": True,
    "scale_inputs": False,
    "absorbing": False,
    "pretrain_rate": 1e-3,
    "pretrain_decay": False,
    "pretrain_likelihood": 1.0,
    "pretrain_early_bias": 0.0,
    "critics": 1,
    "pessimism": 1.0,
    "batch_size": 512,
    "expert_share": 0.5,
    "early_bias": 0.0,
    "n_step": 1,
    "gamma": 0.99,
    "critic_rate": 3e-4,
    "tau": 0.005,
    "target_every": 1,
    "actor_rate": 3e-5,
    "actor_every": 1,
    "actor_delay": 0.0,
    "alpha": 0.01,
    "bc_weight": 0.0,
    "saturation_weight": 0.0,
    "average_rate": 0.0,
    "updates_per_step": 1.0,
    "learning_starts": 1280,
    "round_steps": 20,
    "cut_share": 0.0,
}
"""The plain SAC on which IQ-Learn, PPIL and OPT-AIL were published, with all of our additions switched off."""

AUTHORS: dict[str, Any] = PUBLISHED | {
    "policy_head": "truncated",
    "policy_trunk": 50,
    "policy_width": 1024,
    "pretrain_steps": 100_000,
    "reward_batch": 256,
    "target_clip": 100.0,
    "updates_per_step": 5.0,
    "learning_starts": 2000,
    "round_steps": 40,
}
"""What the CoPT-AIL authors' method and their ablations have in common."""
