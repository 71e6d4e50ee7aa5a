"""One trial's snapshots. Each is one file, `NUMBER.ckpt`, that appears whole or not at all."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from copt.errors import InputError
from copt.training import snapshots
from copt_service.tuning.storage import Store

_NAME = re.compile(r"\d{8}(-[0-9a-f]{8})?\.ckpt")  # names in version 1 folders have a suffix


class Checkpoint(NamedTuple):
    """An intact snapshot."""

    snapshot: bytes
    env_steps: int
    notices: list[str]
    """One for each newer checkpoint that is damaged."""


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of the trial with this name."""

    store: Store
    trial: str

    def names(self) -> list[str]:
        """Oldest first."""
        return [name for name in self.store.names(self.trial) if _NAME.fullmatch(name)]

    def save(self, snapshot: bytes, keep: int) -> None:
        """Add a snapshot, and only then remove all but the newest `keep`, and what a killed writer left."""
        names = self.names()
        names.append(f"{int(names[-1][:8]) + 1 if names else 1:08d}.ckpt")
        self.store.write(f"{self.trial}/{names[-1]}", snapshot)
        for name in self.store.names(self.trial):
            if name in names[:-keep] or name.endswith(".partial"):
                self.store.delete(f"{self.trial}/{name}")

    def latest(self) -> Checkpoint | None:
        """The newest intact checkpoint; None if none was ever taken. If all are damaged, that is an InputError."""
        notices: list[str] = []
        for name in reversed(self.names()):
            snapshot = self.store.read(f"{self.trial}/{name}")
            try:
                return Checkpoint(snapshot, snapshots.unpack(snapshot)[0]["env_steps"], notices)
            except InputError as error:
                if "damaged" not in str(error):  # such as one from a later release, which must not be passed over
                    raise
            notices.append(f"Checkpoint {name} is damaged; using the one before it.")
        if notices:
            raise InputError(
                f"Every checkpoint in {self.store}/{self.trial} is damaged. Restore one from a backup, or start a new "
                "experiment from the run's policy with init=POLICY."
            )
        return None
