"""One trial's snapshots. Each is one file, `NUMBER.ckpt`, that appears whole or not at all."""

import errno
import re
from dataclasses import dataclass
from typing import NamedTuple

from copt.errors import InputError
from copt.training.snapshot_format import DamagedSnapshot, Snapshot
from copt_service.tuning import transfers
from copt_service.tuning.storage import Store

RESERVE_BYTES = 1 << 30
"""A checkpoint leaves this much of the disk free, or its own size if that is less, so that policies can be written."""

_NAME = re.compile(r"\d{8}(-[0-9a-f]{8})?\.ckpt")  # names in version 1 folders have a suffix


class Checkpoint(NamedTuple):
    """An intact snapshot."""

    name: str
    snapshot: Snapshot
    notices: list[str]
    """One for each newer checkpoint that is damaged."""

    @property
    def env_steps(self) -> int:
        """The steps that its runs had taken."""
        return self.snapshot.facts["env_steps"]


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of the trial with this name."""

    store: Store
    trial: str

    def names(self) -> list[str]:
        """Oldest first."""
        return [name for name in self.store.names(self.trial) if _NAME.fullmatch(name)]

    def save(self, snapshot: Snapshot, keep: int) -> None:
        """Add a snapshot, and then remove all but the newest `keep`.

        If the disk is short of room, all but the newest intact one go first. If it still is, nothing is written.
        """
        names, size = self.names(), snapshot.size
        new, needed = f"{int(names[-1][:8]) + 1 if names else 1:08d}.ckpt", size + min(size, RESERVE_BYTES)
        if transfers.free_bytes(self.store) < needed:
            self._keep_only([newest.name] if len(names) > 1 and (newest := self.latest()) else names)
            if (free := transfers.free_bytes(self.store)) < needed:
                room = f"it takes {size / 1e6:,.0f} MB and would fill the disk, which has {free / 1e6:,.0f} MB free"
                raise OSError(errno.ENOSPC, f"No space left on device: {room}")
        transfers.upload(self.store, f"{self.trial}/{new}", snapshot.pieces())
        self._keep_only(self.names()[-keep:])

    def _keep_only(self, kept: list[str]) -> None:
        """Remove every other checkpoint, and what a killed writer left."""
        for name in self.store.names(self.trial):
            if name.endswith(".partial") or (_NAME.fullmatch(name) and name not in kept):
                self.store.delete(f"{self.trial}/{name}")

    def latest(self) -> Checkpoint | None:
        """The newest intact checkpoint; None if none was ever taken. If all are damaged, that is an InputError."""
        notices: list[str] = []
        for name in reversed(self.names()):
            try:
                with transfers.opened(self.store, f"{self.trial}/{name}") as file:
                    return Checkpoint(name, Snapshot.read(file), notices)
            except DamagedSnapshot:  # unlike one from a later release, which must not be passed over
                notices.append(f"Checkpoint {name} is damaged; using the one before it.")
        if notices:
            raise InputError(
                f"Every checkpoint in {self.store}/{self.trial} is damaged. Restore one from a backup, or start a new "
                "experiment from the run's policy with init=POLICY."
            )
        return None
