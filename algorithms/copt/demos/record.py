"""Records demonstrations by playing a policy."""

from copt.demos.dataset import Demos, Episode
from copt.envs import EnvSpec
from copt.rollout.play import Act, play

BATCH = 10


def record_demos(act: Act, spec: EnvSpec, episodes: int, seed: int = 0) -> Demos:
    """Episodes with their rewards, their true endings and, where it can be set again, the simulator's state."""
    played = play(act, spec, episodes, seed, states=True, batch=BATCH)
    return Demos([Episode(**vars(episode)) for episode in played], action_repeat=spec.action_repeat)
