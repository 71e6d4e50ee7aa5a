"""How hyperparameters are declared and described, and how several runs' values become one stack's."""

import ast
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import pairwise
from textwrap import dedent
from typing import Annotated, Any, Literal, NamedTuple, Self, get_type_hints

import torch
from torch import Tensor

from copt.core.losses import PerRun


class Range(NamedTuple):
    """The values that a field may take, and whether the runs of a stack may differ in it."""

    low: float
    high: float
    stacks: bool = False
    gates: bool = False
    """Zero switches a term off altogether, so runs stack only if they agree on whether it is zero."""


Scalar = Annotated[float, Range(0, 1e9, stacks=True)]
Share = Annotated[float, Range(0, 1, stacks=True)]
Weight = Annotated[float, Range(0, 1e9, stacks=True, gates=True)]
Count = Annotated[int, Range(0, 1e9)]
Size = Annotated[int, Range(1, 1 << 16)]
Period = Annotated[int, Range(1, 100)]


def used(value: PerRun) -> bool:
    """Whether a term with this weight has to be computed."""
    return isinstance(value, Tensor) or value != 0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Fields are hyperparameters, and the docstring under each describes it.

    A `Scalar`, `Share` or `Weight` field is a tensor [runs] if the runs of a stack differ in it, and in compiled
    updates unless it is zero.
    """

    name: str = ""
    size: Literal["full", "small"] = "full"
    """`small`, the default on a CPU, lowers `width`, `batch_size` and `updates_per_step` and lengthens rounds."""
    task: Literal["auto", "gait", "goal"] = "auto"
    """Which defaults to use: those for a motion that goes on (`gait`), or for reaching a `goal`. `auto` decides from
    the demonstrations."""
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    """The hyperparameters that somebody chose, which a task's defaults leave alone. It is not one itself."""

    @classmethod
    def names(cls) -> list[str]:
        """The names of the hyperparameters."""
        return [each.name for each in fields(cls) if each.name not in ("name", "given")]

    @classmethod
    def descriptions(cls) -> dict[str, str]:
        """What each hyperparameter means. A field that only changes a default keeps the description it inherits."""
        found = {name: text for base in reversed(cls.__mro__[:-1]) for name, text in _docstrings(base).items()}
        return {name: found.get(name, "") for name in cls.names()}

    @classmethod
    @cache
    def ranges(cls) -> dict[str, Range]:
        """The values that each numeric hyperparameter may take."""
        hints = get_type_hints(cls, include_extras=True)
        notes = {name: getattr(hints[name], "__metadata__", ()) for name in cls.names()}
        return {name: note for name, found in notes.items() for note in found if isinstance(note, Range)}

    def settings(self) -> dict[str, Any]:
        """Every hyperparameter, as JSON values."""
        return {name: getattr(self, name) for name in self.names()}

    def stack_key(self) -> tuple[Any, ...]:
        """Equal for methods that can be trained as one model."""
        key = self.settings()
        for name, allowed in self.ranges().items():
            if allowed.stacks:
                key[name] = allowed.gates and used(key[name])
        return type(self), tuple(key.items())

    def stack(self, runs: Sequence["Settings"], device: torch.device, *, traced: bool = False) -> Self:
        """The settings of `runs` as one. If `traced`, shared values are tensors too, so no kernel depends on them."""
        columns = {name: [getattr(run, name) for run in runs] for name, span in self.ranges().items() if span.stacks}
        tensors: dict[str, Any] = {
            name: torch.tensor(values, dtype=torch.float32, device=device)
            for name, values in columns.items()
            if (any(values) if traced else len(set(values)) > 1)
        }
        return replace(self, **tensors)


@cache
def _docstrings(cls: type) -> dict[str, str]:
    """The text under each field of one class. Python keeps it only in the source."""
    try:
        [definition] = ast.parse(dedent(inspect.getsource(cls))).body
    except (OSError, TypeError):  # typed into an interpreter
        return {}
    found = {}
    for pair in pairwise(getattr(definition, "body", ())):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found
