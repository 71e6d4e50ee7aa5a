"""What a job is asked to do. It travels as a file, so no text of the user's ever meets a shell."""

import hashlib
import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from copt.errors import InputError

VERSION = 2
FOLDER = "copt-job"  # inside the job's working folder; not a legal module name, so it hides none of the user's
REQUEST_FILE = f"{FOLDER}/request.json"
SEALED_FILE = f"{FOLDER}/sealed"
SEAL_VARIABLE = "COPT_JOB_SEAL"
JOB_VARIABLE = "COPT_JOB"
STOPPED = 130
"""The exit status of a driver that was stopped."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """The part of a job that is stored and uploaded. Version 1 had no `init`, and did not mask its experiment."""

    id: str
    experiment: dict[str, Any]
    """With its secrets masked."""
    demos: dict[str, str]
    """For each task that has demonstrations from files, the SHA-256 of the one file that they have been joined in."""
    init: dict[str, str] = field(default_factory=dict)
    """For each task that starts from a policy, that policy's folder in the job's working folder."""
    resume: list[str] | None = None
    """The overrides of a resumed job; None when it is first submitted."""

    def write(self, bundle: Path) -> None:
        (bundle / FOLDER).mkdir(exist_ok=True)
        (bundle / REQUEST_FILE).write_text(json.dumps(asdict(self) | {"version": VERSION}))

    @classmethod
    def read(cls, bundle: Path) -> Self:
        fields = json.loads((bundle / REQUEST_FILE).read_text())
        if fields.pop("version") not in (1, VERSION):
            raise InputError("This job was submitted by another version of copt. Resume it with that version.")
        return cls(**fields)


@dataclass(frozen=True, kw_only=True)
class Secrets:
    """The part of a job that is never stored.

    Ray lists a job's variables and leaves its files on every node. So the secrets travel encrypted among the files,
    with a key for this attempt among the variables, and neither reveals anything alone.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    """The experiment's secrets, by dotted path."""
    variables: dict[str, str] = field(default_factory=dict)

    def seal(self, bundle: Path) -> dict[str, str]:
        """Write them to `bundle`, and return the variables that the job needs to read them."""
        from cryptography.fernet import Fernet

        if not self.settings and not self.variables:
            return {}
        key = Fernet.generate_key()
        (bundle / FOLDER).mkdir(exist_ok=True)
        (bundle / SEALED_FILE).write_bytes(Fernet(key).encrypt(json.dumps(asdict(self)).encode()))
        return {SEAL_VARIABLE: key.decode()}

    @classmethod
    def unseal(cls, bundle: Path) -> Self:
        from cryptography.fernet import Fernet

        key = os.environ.get(SEAL_VARIABLE)
        return cls(**json.loads(Fernet(key).decrypt((bundle / SEALED_FILE).read_bytes()))) if key else cls()


def as_override(path: str) -> str:
    """The key that sets the setting at this dotted path on the command line."""
    return re.sub(r"^env\.\d+\.", "env.", path)


def missing_secrets(job_id: str, paths: list[str]) -> InputError:
    again = " ".join(dict.fromkeys(f"{as_override(path)}=VALUE" for path in paths))
    return InputError(f"Secrets are not stored with a job. Give them again: copt jobs resume {job_id} {again}")


def demos_file(folder: Path, digest: str) -> Path:
    return folder / FOLDER / f"{digest}.npz"


def digest_of(file: Path) -> str:
    """What a file of demonstrations is known by."""
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
