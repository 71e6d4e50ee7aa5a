"""What a job is asked to do. It travels as a file, so no text of the user's ever meets a shell."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from copt.errors import InputError

VERSION = 1
FOLDER = "copt-job"  # inside the job's working folder; not a legal module name, so it hides none of the user's


@dataclass(frozen=True, kw_only=True)
class Request:
    id: str
    experiment: dict[str, Any]
    demos: dict[str, str]
    """For each task that has a file of demonstrations, that file's SHA-256."""
    resume: list[str] | None = None
    """The overrides of a resumed job; None when it is first submitted."""
    version: int = VERSION

    def write(self, bundle: Path) -> None:
        (bundle / FOLDER).mkdir(exist_ok=True)
        (bundle / FOLDER / "request.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, bundle: Path) -> Self:
        fields = json.loads((bundle / FOLDER / "request.json").read_text())
        if fields["version"] != VERSION:
            raise InputError("This job was submitted by another version of copt. Resume it with that version.")
        return cls(**fields)


def demos_file(folder: Path, digest: str) -> Path:
    return folder / FOLDER / f"{digest}.npz"
