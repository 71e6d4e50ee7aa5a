"""What a run measured, draw by draw, and the bounds beside it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from copt.exact.settings import Settings

BATCH_ENTRIES = 4_000_000  # of the largest array in a batch of draws: 32 MB

Values = dict[str, dict[str, np.ndarray]]  # quantity -> algorithm -> [draws]


@dataclass(frozen=True)
class Bound:
    """`measured` ≤ `bound`, each [draws] or a number. A bound above `ceiling` says nothing."""

    name: str
    algorithm: str
    quantity: str
    measured: np.ndarray
    bound: np.ndarray | float
    ceiling: float
    source: Literal["read", "derived", "order only"]  # "order only": read without constants, which are set to 1
    needs: str | None = None  # an assumption that this run does not meet

    def summary(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "algorithm": self.algorithm,
            "quantity": self.quantity,
            "measured": _finite(np.mean(self.measured)),
            "bound": _finite(np.mean(self.bound)),
            "vacuous": bool(np.mean(self.bound) > self.ceiling),
            "held": float(np.mean(self.measured <= self.bound)),
            "source": self.source,
            "needs": self.needs,
        }


@dataclass(frozen=True)
class Result:
    values: Values
    bounds: list[Bound]
    constants: dict[str, float]

    def summary(self) -> dict[str, Any]:
        """Means over the draws as JSON data. An infinite value, or the error of a single draw, is None."""
        return {
            **self._reduce(np.mean),
            "standard_error": self._reduce(_standard_error),
            "bounds": [bound.summary() for bound in self.bounds],
            "constants": self.constants,
        }

    def _reduce(self, statistic: Callable[[np.ndarray], Any]) -> dict[str, dict[str, float | None]]:
        with np.errstate(over="ignore", invalid="ignore"):
            return {
                quantity: {algorithm: _finite(statistic(draws)) for algorithm, draws in row.items()}
                for quantity, row in self.values.items()
            }


def in_batches(measure: Callable[[int, np.random.Generator], Values], settings: Settings, entries: int) -> Values:
    """Call `measure(draws, rng)` on as many draws at a time as fit, given the largest array's `entries` for one."""
    rng, size = np.random.default_rng(settings.seed), max(1, BATCH_ENTRIES // entries)
    batches = [measure(min(size, settings.draws - done), rng) for done in range(0, settings.draws, size)]
    return {
        quantity: {algorithm: np.concatenate([batch[quantity][algorithm] for batch in batches]) for algorithm in row}
        for quantity, row in batches[0].items()
    }


def _standard_error(draws: np.ndarray) -> float:
    return draws.std(ddof=1) / math.sqrt(len(draws)) if len(draws) > 1 else math.nan


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
