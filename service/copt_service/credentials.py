"""An experiment's secrets, kept in a private file outside its folder, since people share and upload that folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from copt.cache import cache_dir
from copt.files import write_atomic
from copt.redaction import masked, unmasked
from copt_service.output import file_safe


def keep(owner: str, secrets: Mapping[str, Any]) -> None:
    """Store secrets, by dotted path, under the id of an experiment or job. Only this account can read them."""
    if secrets:
        _file(owner).parent.chmod(0o700)
        write_atomic(_file(owner), json.dumps(secrets).encode())
        _file(owner).chmod(0o600)


def kept(owner: str) -> dict[str, Any]:
    """What `keep` stored on this machine, if anything."""
    try:
        return json.loads(_file(owner).read_bytes())
    except (OSError, ValueError):
        return {}


def forget(owner: str) -> None:
    """Remove what `keep` stored."""
    _file(owner).unlink(missing_ok=True)


def with_secrets(spec: dict[str, Any], out: Path) -> dict[str, Any]:
    """The public description of an environment of the experiment in `out`, with the secrets that are kept for it."""
    try:
        settings = json.loads((out / "settings.json").read_bytes())
        for env in unmasked(settings["experiment"], kept(settings["id"]))["env"]:
            if (env["id"], masked(env["kwargs"])) == (spec["id"], spec["kwargs"]):
                return spec | {"kwargs": env["kwargs"]}
    except (OSError, ValueError, KeyError, TypeError):
        pass  # building the environment then names what is missing
    return spec


def _file(owner: str) -> Path:
    # The end of an id is what tells it from others.
    return cache_dir("secrets") / f"{file_safe(owner[-60:])}.json"
