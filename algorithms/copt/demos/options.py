"""What a user can say about a file of demonstrations, in YAML or on the command line."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import groupby
from typing import Any

from copt.errors import InputError

# ruff: noqa: RUF009 (`_option` makes a field, not a shared default)
Names = tuple[str, ...] | str | None


def _option(metavar: str, help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": help})


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Every field is optional. Lists of names may be one comma-separated string, and may hold patterns (`state_*`)."""

    format: str | None = _option("NAME", "the format, where the content does not settle it")
    obs: Names = _option("NAMES", "columns or keys of the observation, in order")
    action: Names = _option("NAMES", "columns or keys of the action, in order; or `none` to ignore the actions")
    images: Names = _option("NAMES", "the file's image for each of the environment's, in its order; or `none`")
    next_obs: Names = _option("NAMES", "columns or keys of the next observation")
    reward: str | None = _option("NAME", "column of rewards")
    episode: Names = _option("NAMES", "columns that identify a row's episode")
    step: str | None = _option("NAME", "column that counts steps or time; an episode starts where it falls")
    terminated: str | None = _option("NAME", "column that flags real terminations")
    truncated: str | None = _option("NAME", "column that flags time limits")
    done: str | None = _option("NAME", "column that flags an episode's end, of either kind")
    time: str | None = _option("NAME", "column of time stamps, which show dropped frames; or `none`")
    mask: str | None = _option("NAME", "column that is 0 on padding; or `none` to keep every row")
    success: str | None = _option("NAME", "column that flags success; attempts that never have it are left out")
    keep_failed: bool = _option("", "keep the attempts that the file marks as failed", False)
    first_axis: str | None = _option("AXIS", "`episode` or `step`: what the first of two leading axes counts")
    subset: str | None = _option("NAME", "the robomimic mask or RLlib policy to read")
    delimiter: str | None = _option("CHAR", "CSV field separator")
    decimal: str | None = _option("CHAR", "CSV decimal mark")
    encoding: str | None = _option("NAME", "CSV text encoding (default: UTF-8)")
    column_order: tuple[int, ...] | str | None = _option("ORDER", "repair: file columns to take, as in 1-14,0,15-23")
    action_offset: int = _option("N", "repair: observation t goes with the action stored in row t+N", 0)
    action_repeat: int | None = _option("N", "repair: the action repeat that the data was recorded at")
    action_units: str | None = _option(
        "UNITS", "repair: `normalized` if actions are in [-1, 1], not the environment's units"
    )
    action_order: str | None = _option("ORDER", "repair: the file's action columns to take, as in 1,0,2-5")
    action_range: str | None = _option("RANGES", "repair: the file's values for an action's two bounds, as in 4=1..0")
    obs_scale: str | None = _option("FACTORS", "repair: multiply observation columns, as in 0-3=0.0174533,7=0.001")
    image_repairs: Names = _option(
        "REPAIRS", "repair: frames are upside_down, mirrored or bgr, as in bgr,wrist=mirrored"
    )
    tolerate: Names = _option("KINDS", "repair: go on despite problems such as non_finite, action_bounds or range")

    def __post_init__(self) -> None:
        for name in ("obs", "action", "next_obs", "episode", "images", "image_repairs", "tolerate"):
            if (names := getattr(self, name)) is not None:
                listed = names.split(",") if isinstance(names, str) else names
                object.__setattr__(self, name, tuple(str(item).strip() for item in listed))
        if self.column_order is not None:
            order = parse_order(self.column_order) if isinstance(self.column_order, str) else tuple(self.column_order)
            object.__setattr__(self, "column_order", order)
        if self.action_repeat is not None and self.action_repeat < 1:
            raise InputError(f"action_repeat must be at least 1, not {self.action_repeat}.")
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.first_axis not in (None, "episode", "step"):
            raise InputError(f"first_axis must be `episode` or `step`, not {self.first_axis!r}.")
        if self.ignores_actions:
            self.refuse_action_repairs()

    @property
    def ignores_actions(self) -> bool:
        """Whether `action` is `none`."""
        return self.action == ("none",)

    def refuse_action_repairs(self) -> None:
        """Raise `InputError` for any option that needs actions."""
        for name in "action_offset", "action_units", "action_order", "action_range":
            if getattr(self, name):
                raise InputError(f"`{name}` repairs actions, but no actions are read. Remove it.")


def order_text(order: Sequence[int]) -> str:
    """A value for `column_order`, written short: [1, 2, 3, 0] gives '1-3,0'."""
    runs = ([column for _, column in run] for _, run in groupby(enumerate(order), lambda item: item[1] - item[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


def parse_order(text: str, option: str = "column_order") -> tuple[int, ...]:
    """The columns in text such as '1-3,0'."""
    runs = [re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", run) for run in text.split(",")]
    if not all(run and int(run[1]) <= int(run[2] or run[1]) for run in runs):
        raise InputError(f"{option} must list columns from 0, as in 1-14,0,15-23, not {text!r}.")
    return tuple(column for run in runs if run for column in range(int(run[1]), int(run[2] or run[1]) + 1))


def add_read_flags(parser: argparse.ArgumentParser) -> None:
    """Give `parser` a flag for each field of ReadOptions."""
    group = parser.add_argument_group("reading the demonstrations")
    for option in fields(ReadOptions):
        flag, metavar = "--" + option.name.replace("_", "-"), option.metadata["metavar"]
        form: Any = (
            {"type": int if metavar == "N" else str, "metavar": metavar} if metavar else {"action": "store_true"}
        )
        help = option.metadata["help"]
        group.add_argument(flag, dest=f"read_{option.name}", default=option.default, help=help, **form)


def options_from_flags(args: argparse.Namespace) -> ReadOptions:
    return ReadOptions(**{option.name: getattr(args, f"read_{option.name}") for option in fields(ReadOptions)})
