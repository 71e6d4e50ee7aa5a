"""The mark that demonstrations carry once they fit an environment, so that the check is not made twice."""

import hashlib
import json

import numpy as np

from copt.demos.dataset import Demos
from copt.envs import EnvSpec


def mark_checked(demos: Demos, spec: EnvSpec) -> Demos:
    """The same demonstrations, marked as ready to train on in `spec`."""
    return demos.marked_checked(_mark(demos, spec))


def is_checked(demos: Demos, spec: EnvSpec) -> bool:
    """Whether these very episodes were marked for this environment."""
    if demos.checked is None or demos.checked != _mark(demos, spec):
        return False
    if not demos.has_actions:
        return True
    low, high = map(np.float32, spec.action_bounds or (-np.inf, np.inf))
    return bool(np.all((demos.episodes.action >= low) & (demos.episodes.action <= high)))


def _mark(demos: Demos, spec: EnvSpec) -> str:
    # Listing every key in the environment's own order is the same as listing none.
    vectors = [part.path[0] for part in demos.parts if part.path]
    images = [name.split("/")[0] for name in (*(part.name for part in demos.images), *demos.missing) if name]
    keys = sorted(spec.obs_keys or dict.fromkeys(vectors + images), key=lambda key: key not in vectors)
    described = spec.public() | {"obs_keys": keys, "success": None, "action_bounds": None}
    return hashlib.sha256(json.dumps([described, demos.digest()], sort_keys=True, default=repr).encode()).hexdigest()
