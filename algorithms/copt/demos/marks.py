"""The mark that demonstrations carry once they fit an environment, so that the check is not made twice."""

import hashlib
import json
from dataclasses import asdict

from copt.demos.dataset import Demos
from copt.envs import EnvSpec
from copt.redaction import masked


def mark_checked(demos: Demos, spec: EnvSpec) -> Demos:
    """The same demonstrations, marked as ready to train on in `spec`."""
    return demos.marked_checked(_mark(demos, spec))


def is_checked(demos: Demos, spec: EnvSpec) -> bool:
    """Whether these very episodes were marked for this environment."""
    return demos.checked is not None and demos.checked == _mark(demos, spec)


def _mark(demos: Demos, spec: EnvSpec) -> str:
    # Listing every key in the environment's own order is the same as listing none.
    own_keys = tuple(dict.fromkeys(part.path[0] for part in demos.parts if part.path))
    described = masked(asdict(spec)) | {"obs_keys": spec.obs_keys or own_keys}
    return hashlib.sha256(json.dumps([described, demos.digest()], sort_keys=True, default=repr).encode()).hexdigest()
