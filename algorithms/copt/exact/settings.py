"""The settings of each algorithm. Nothing here imports NumPy, so the command line can build its options from them."""

import math
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from copt.errors import InputError, unknown

MAX_EPISODES = 10**9
MAX_ITERATIONS = 10**6
MAX_DRAWS = 10**5
BEHAVIOURS = ("own", "uniform", "expert")


def option(default: Any, help: str) -> Any:
    """A dataclass field with the text that `--help` shows for it."""
    return field(default=default, metadata={"help": help})


def check_count(name: str, value: Any, least: int, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


def check_number(name: str, value: Any, least: float = 1e-9, most: float = 1e9) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    demos: int = option(100, "expert episodes, N")
    iterations: int = option(5, "iterations, K")
    draws: int = option(100, "independent repetitions, each with fresh data")
    seed: int = option(0, "seed of the data and of the random first reward")
    failure_probability: float = option(0.1, "the bounds' δ or ξ")

    def __post_init__(self) -> None:
        check_count("demos", self.demos, 1, MAX_EPISODES)
        check_count("iterations", self.iterations, 1, MAX_ITERATIONS)
        check_count("draws", self.draws, 1, MAX_DRAWS)
        check_count("seed", self.seed, 0)
        check_number("failure_probability", self.failure_probability, most=0.999)


@dataclass(frozen=True, kw_only=True)
class Tabular(Settings):
    """BC, policy-pretrained AIL, CoPT-AIL and OAL on the same demonstrations."""

    step_size: float | Literal["standard", "paper"] = option("standard", "η: standard, paper or a number")
    smoothing: float = option(1.0, "BC's pseudo-count, c")
    control: bool = option(False, "also run best-response, whose first reward is the best response to BC")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("smoothing", self.smoothing)
        if not isinstance(self.control, bool):
            raise InputError(f"control must be true or false, not {self.control!r}.")
        if self.step_size not in ("standard", "paper"):
            check_number("step_size, unless standard or paper,", self.step_size)


@dataclass(frozen=True, kw_only=True)
class Linear(Settings):
    demos: int = option(1000, "expert episodes, N₁")
    iterations: int = option(1000, "iterations, K")
    draws: int = option(10, "independent repetitions, each with fresh data")
    bonus: float = option(0.01, "c_κ, the scale of the optimistic bonus; 0 turns it off")
    step_scale: float = option(10.0, "multiplier of the policy's theoretical step size α")
    ridge: float = option(1.0, "the regression's λ")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("bonus", self.bonus, least=0)
        check_number("step_scale", self.step_scale)
        check_number("ridge", self.ridge, least=1e-6)


@dataclass(frozen=True, kw_only=True)
class Ogapi(Linear):
    """OGAPI: online and optimistic, one episode for each iteration."""


@dataclass(frozen=True, kw_only=True)
class Pgapi(Linear):
    """PGAPI: offline and pessimistic, from demonstrations and a second data set."""

    bonus: float = option(0.1, "c_κ, the scale of the pessimistic penalty; 0 turns it off")
    data: int = option(1000, "episodes in the second data set, N₂")
    behaviour: str = option("own", "what gathers them: own (the MDP's, else uniform), uniform or expert")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("data", self.data, 1, MAX_EPISODES)
        if self.behaviour not in BEHAVIOURS:
            raise unknown("behaviour", str(self.behaviour), BEHAVIOURS)


ALGORITHMS: dict[str, type[Settings]] = {"tabular": Tabular, "ogapi": Ogapi, "pgapi": Pgapi}
