"""The `search` section of an experiment."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from copt.errors import InputError
from copt_service.yaml_input import Count, Lowered, Section, Seed, distinct, key_form, listed, parse_override, respelt


class Dimension(Section):
    """The values that one hyperparameter may take."""

    choice: Annotated[list[JsonValue], Field(min_length=1), AfterValidator(distinct)] | None = None
    """A list of values. The list alone means the same."""
    uniform: tuple[float, float] | None = None
    """[low, high], drawn uniformly."""
    log_uniform: tuple[float, float] | None = None
    """[low, high], drawn uniformly on a logarithmic scale."""
    integer: tuple[int, int] | None = None
    """[low, high], for whole numbers."""

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):  # 0.1,0.3
            return {"choice": [parse_override(f"value={part}")[1] for part in listed(value)]}
        return value if isinstance(value, dict) else {"choice": listed(value)}

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self.model_dump(exclude_none=True)) != 1:
            raise InputError("give a list of values, or one of uniform, log_uniform and integer with [low, high]")
        if self.choice is None and self.extremes[0] >= self.extremes[1]:
            raise InputError(f"{self.extremes} must be [low, high], with low below high")
        if self.log_uniform and self.log_uniform[0] <= 0:
            raise InputError("log_uniform needs limits above 0. Raise the lower one, or use uniform")
        return self

    @property
    def extremes(self) -> list[Any]:
        """Every choice, or the two ends of the range."""
        return list(self.choice or self.uniform or self.log_uniform or self.integer or ())


class Asha(Section):
    """At `grace_steps` times each power of `reduction`, only the best 1/`reduction` of the runs so far go on."""

    grace_steps: Count | None = None
    """By default a ninth of the budget."""
    reduction: Annotated[float, Field(ge=1.1)] = 3.0
    """At each comparison, one run in so many goes on."""


def _metric(name: Any) -> Any:
    return {"success": "success_rate"}.get(key_form(name), key_form(name))


class Search(Section):
    """Which settings to try, and what to judge them by."""

    space: Annotated[dict[str, Dimension], Field(min_length=1), AfterValidator(respelt)]
    """The values to try, under each hyperparameter's name."""
    algorithm: Annotated[Literal["grid", "random", "optuna"] | None, Lowered] = None
    """By default a grid if every dimension is a list, else random."""
    samples: Annotated[Count, Field(le=10_000)] = 20
    """The candidates for each method. A grid ignores it."""
    seed: Seed = 0
    """The seed that draws the candidates."""
    metric: Annotated[
        Literal["auto", "success_rate", "return", "end_distance", "state_distance"], BeforeValidator(_metric)
    ] = "auto"
    """By default the success rate if every task reports one, else the return, or with no reward the end distance."""
    asha: Annotated[Asha | None, BeforeValidator(lambda on: ({} if on else None) if isinstance(on, bool) else on)] = (
        None
    )
    """`true` or a mapping, to end the poorer runs early."""

    @model_validator(mode="after")
    def _choose_algorithm(self) -> Self:
        ranges = [name for name, dimension in self.space.items() if dimension.choice is None]
        if ranges and self.algorithm == "grid":
            raise InputError(f"a grid needs a list of values for {ranges[0]}. List them, or use random or optuna")
        self.algorithm = self.algorithm or ("random" if ranges else "grid")
        return self
