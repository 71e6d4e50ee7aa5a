"""How release 0.1.0 wrote this folder, but for updates.json:

PYTHONPATH=RELEASE/algorithms:RELEASE/tests:tests python tests/methods/version1/make.py
"""

from pathlib import Path

import numpy as np
import torch
from reach_task import reach, reach_demos
from toy_tasks import finish, tiny, tiny_plan

from copt.local import trainer_for

folder = Path(__file__).parent
method = tiny("copt-ail", width=4, policy_width=4, pretrain_steps=300, pretrain_rate=0.02, replay_size=150)
trainer = finish(
    trainer_for(tiny_plan([method], spec=reach(api_key="made-up-key"), demos=reach_demos(), env_steps=160))
)
trainer.policy().save(folder)
trainer.reward().save(folder)
(folder / "snapshot.ckpt").write_bytes(trainer.snapshot())
obs, action, next_obs = reach_demos(2).transitions()[:3]
replay = trainer.learner.replay
ring = replay[replay.starts[0, :, None] + (torch.arange(150) + int(replay.written[0, 0])) % 150]
answers = {"action": trainer.policy().act(obs), "reward": trainer.reward()(obs, action, next_obs)}
np.savez(folder / "answers.npz", **answers, **{f"ring_{name}": getattr(ring, name)[0] for name in ring._fields[:3]})
print(int((ring.obs[..., -1] > 0).sum()), "terminations")
