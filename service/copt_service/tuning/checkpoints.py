"""One trial's snapshots. Each is one file, `NUMBER-CHECKSUM.ckpt`, that appears whole or not at all."""

import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

from copt.errors import InputError
from copt_service.tuning.storage import Store

_NAME = re.compile(r"(\d{8})-([0-9a-f]{8})\.ckpt")


def _checksum(data: bytes) -> str:
    return f"{zlib.crc32(data):08x}"


@dataclass(frozen=True)
class Checkpoints:
    store: Store
    trial: str

    def names(self) -> list[str]:
        """Oldest first."""
        return [name for name in self.store.names(self.trial) if _NAME.fullmatch(name)]

    def save(self, snapshot: bytes, keep: int) -> None:
        """Add a snapshot, and only then remove all but the newest `keep`, and what a killed writer left."""
        names = self.names()
        number = int(names[-1][:8]) + 1 if names else 1
        names.append(f"{number:08d}-{_checksum(snapshot)}.ckpt")
        self.store.write(f"{self.trial}/{names[-1]}", snapshot)
        for name in self.store.names(self.trial):
            if name in names[:-keep] or name.endswith(".partial"):
                self.store.delete(f"{self.trial}/{name}")

    def restore(self, load: Callable[[bytes], None]) -> list[str]:
        """Pass the newest intact snapshot, if there is any, to `load`. Returns a notice for each damaged one."""
        notices: list[str] = []
        for name in reversed(self.names()):
            snapshot = self.store.read(f"{self.trial}/{name}")
            if _checksum(snapshot) == name[9:17]:
                load(snapshot)
                return notices
            notices.append(f"Checkpoint {name} is damaged; using the one before it.")
        if notices:
            raise InputError(f"Every checkpoint in {self.store}/{self.trial} is damaged. Restore one from a backup.")
        return notices
