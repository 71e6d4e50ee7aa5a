"""A sweep as its YAML file gives it: the options of one algorithm, of which every list is swept."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from copt.errors import InputError, unknown
from copt_service.theory.study import Study
from copt_service.yaml_input import Lowered, Section, apply_overrides, distinct, listed, presets, read_yaml, validated

MAX_POINTS = 256


class _File(Section):
    model_config = ConfigDict(extra="allow")

    name: str
    algorithm: Annotated[str, Lowered]
    x: str
    y: Annotated[list[str], Field(min_length=1), BeforeValidator(listed), AfterValidator(distinct)] = ["gap"]  # noqa: RUF012


@dataclass(frozen=True)
class Sweep:
    """`studies[i]` runs `points[i]`, which holds its value of each swept option. `y` is plotted against `x`."""

    name: str
    x: str
    y: list[str]
    points: list[dict[str, Any]]
    studies: list[Study]


def load_sweep(file_or_preset: str, overrides: Sequence[str] = ()) -> Sweep:
    """Read and check a sweep, down to opening each of its MDPs."""
    path = Path(file_or_preset)
    if not path.is_file() and not path.suffix:
        if file_or_preset not in presets("theory"):
            raise unknown("file or preset", file_or_preset, presets("theory"))
        path = presets("theory")[file_or_preset]
    data = {"name": path.stem} | read_yaml(path)
    if "mdp" in data:  # in the file, paths start from the file; in an override, from the current folder
        data["mdp"] = [_anchored(mdp, path.parent) for mdp in listed(data["mdp"])]
    file = validated(_File, apply_overrides(data, overrides))
    options = {name: listed(value) for name, value in (file.model_extra or {}).items() if value is not None}
    if "mdp" not in options:
        raise InputError("mdp: this key is required. Add it to the file, or give mdp=cliff.")
    options["mdp"] = [_anchored(mdp, Path()) for mdp in options["mdp"]]
    _check_grid(options, file.x)

    grid = [dict(zip(options, values, strict=True)) for values in product(*options.values())]
    studies = [Study.of(file.algorithm, settings) for settings in grid]
    _check_studies(studies, file.y)
    swept = [name for name, values in options.items() if len(values) > 1 or name == "mdp"]
    return Sweep(file.name, file.x, file.y, [{name: settings[name] for name in swept} for settings in grid], studies)


def _anchored(mdp: Any, folder: Path) -> Any:
    """A file's absolute path, since trials start in another folder."""
    return str((folder / Path(mdp).expanduser()).absolute()) if str(mdp).endswith(".npz") else mdp


def _check_grid(options: dict[str, list[Any]], x: str) -> None:
    points = math.prod(map(len, options.values()))
    if not 1 <= points <= MAX_POINTS:
        raise InputError(f"The sweep has {points:,} points, and must have from 1 to {MAX_POINTS}. Change its lists.")
    for name, values in options.items():
        try:
            distinct(values)
        except ValueError as error:
            raise InputError(f"{name}: {error}.") from None
    values = options.get(x, [])
    if len(values) < 2 or not all(type(value) in (int, float) and value > 0 for value in values):
        raise InputError(f"x is {x!r}, so list two or more positive numbers under that key, as in `{x}: [10, 100]`.")


def _check_studies(studies: list[Study], quantities: list[str]) -> None:
    for study in {repr(study.source): study for study in studies}.values():
        mdp = study.open()
    brief = replace(study, settings=replace(study.settings, iterations=1, draws=1))
    measured = brief.run(mdp)["standard_error"]
    for quantity in quantities:
        if quantity not in measured:
            raise unknown("quantity for y", quantity, measured)
