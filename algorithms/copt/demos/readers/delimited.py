"""CSV and its relatives, as people and spreadsheets save them."""

import csv
import io
import re
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from copt.demos.lazy import LazyMapping
from copt.demos.limits import MAX_WIDTH, spend
from copt.demos.options import ReadOptions
from copt.demos.readers.columns import narrowed
from copt.demos.readers.roles import assign_roles, time_column
from copt.demos.rows import FLAGS, MissingColumns, NoDemos
from copt.errors import InputError

_HEAD_LINES, _DECIMAL_LINES, _LINE_CHARS = 200, 2000, 2**20
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*")
_VALUE = rf"(?i){_NUMBER.pattern}|\s*([\[(].*[\])]|true|false|yes|no|-?inf|[-+\u2212]?[\d.,'\s]+)\s*"
_WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0", "": "nan"}


class _Shape(NamedTuple):
    delimiter: str
    names: list[str]
    skip: int
    """Lines before the data."""
    headed: bool
    width: int


class _Table(LazyMapping):
    """A frame's columns, each parsed when asked for, so that only those in use must be sound."""

    branches = ()

    def __init__(self, frame: pd.DataFrame, decimal: str, labels: list[str], notes: list[str]) -> None:
        self._frame, self._decimal, self._labels, self.notes = frame, decimal, labels, notes
        self._entries: dict[str, Any] = dict.fromkeys(frame.columns)

    def __getitem__(self, name: str) -> np.ndarray:
        if self._entries[name] is None:
            if isinstance(cells := self._frame[name], pd.DataFrame):
                raise InputError(f"Two columns are named {name!r}. Rename one.")
            if name in self._labels and cells.isna().any():
                raise InputError(f"Line {cells.isna().idxmax()} has no {name!r}. Every row must name its episode.")
            if cells.dtype.kind != "O":
                self._entries[name] = narrowed(cells.to_numpy())
            elif name in self._labels or not _is_value(cells.dropna()[:_DECIMAL_LINES]).any():
                self._entries[name] = cells.astype(str).str.strip().to_numpy(object)
            else:
                self._entries[name] = _parse(cells, self._decimal)
        return self._entries[name]


def read_delimited(stream: IO[bytes], options: ReadOptions) -> Any:
    """The columns by name; or, for a file with no header and no options, one array."""
    try:
        text = io.TextIOWrapper(stream, options.encoding or "utf-8-sig", errors="backslashreplace")
    except LookupError:
        raise InputError(f"Unknown encoding {options.encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    head = list(islice(iter(lambda: text.readline(_LINE_CHARS), ""), _HEAD_LINES))
    if any("\0" in line for line in head):
        raise InputError("This is neither a format we know nor UTF-8 text. For UTF-16 text, use --encoding utf-16.")
    if max(map(len, head), default=0) >= _LINE_CHARS:
        raise InputError(f"A line is longer than the limit of {_LINE_CHARS:,} characters.")
    shape = _find_shape(head, options)
    bare = not shape.headed and not options.obs and (options.ignores_actions or not options.action)
    try:
        roles = {"obs": shape.names} if bare else assign_roles(shape.names, options)
    except MissingColumns:
        if not time_column(shape.names, options):
            raise
        roles = {"obs": shape.names}  # another file may hold the rest
    text.seek(0)
    lines, last = 0, ""
    for lines, line in enumerate(text, 1):  # noqa: B007
        last = line
    spend(8 * lines * shape.width)
    tail = [] if last.endswith("\n") else _cells([last], shape.delimiter)[0]
    if len(tail) < len(shape.names) and any(map(_NUMBER.fullmatch, tail)):
        raise InputError(
            f"Line {lines} has too few fields: the file looks truncated. Remove the line or copy it again."
        )
    values = [name for role in ("obs", "action", "reward", "time") for name in roles.get(role, ())]
    head_rows = _frame(text, shape, ".", _DECIMAL_LINES)
    decimal = options.decimal or _decimal_mark(head_rows.loc[:, head_rows.columns.isin(values)])
    frame, notes = _frame(text, shape, decimal), []
    if not bare and (stray := _stray_lines(frame, [*roles["obs"], *roles.get("action", ())])).any():
        lines_named = ", ".join(map(str, frame.index[stray][:10]))
        notes.append(f"Skipped {stray.sum()} line(s) of text among the data: line {lines_named}.")
        if roles.keys().isdisjoint(("episode", "step", "time", "next_obs", "first", *FLAGS)):
            frame = frame.assign(is_first=stray.shift(fill_value=False))  # it may be all that parts two episodes
        frame = frame[~stray]
    if (beyond := frame.iloc[:, len(shape.names) : shape.width].notna().any(axis=1)).any():
        raise InputError(
            f"Line {beyond.idxmax()} has more fields than the header's {len(shape.names)}. "
            "If its numbers have decimal commas, save the file with semicolons between fields."
        )
    if frame.empty:
        raise NoDemos("There are no rows of data.")
    table = _Table(frame.loc[:, frame.columns != ""], decimal, roles.get("episode", []), notes)
    return (
        np.column_stack(
            [_parse(frame[name], decimal) if table[name].dtype == object else table[name] for name in table]
        )
        if bare
        else table
    )


def _is_value(cells: pd.Series) -> pd.Series:
    return cells.astype(str).str.fullmatch(_VALUE) & cells.notna()


def _stray_lines(frame: pd.DataFrame, used: list[str]) -> pd.Series:
    """Lines that a program printed among the data: they have text where values belong, and lack most values."""
    is_used, stray = frame.columns.isin(used), pd.Series(False, frame.index)
    short = frame[frame.loc[:, is_used].isna().any(axis=1)]
    is_text = [dtype.kind == "O" for dtype in frame.dtypes]
    if short.empty or not any(is_text):
        return stray
    filled = short.notna().to_numpy()
    is_value, holds_values = filled.copy(), np.ones(len(is_text), bool)
    for i in np.flatnonzero(is_text):
        is_value[:, i] = _is_value(short.iloc[:, i])
        holds_values[i] = _is_value(frame.iloc[:, i].dropna()[:_DECIMAL_LINES]).mean() >= 0.5
    misplaced, values = filled & ~is_value & holds_values, is_value[:, is_used].sum(axis=1)
    is_remark = misplaced[:, ~is_used].any(axis=1) & (2 * values < is_used.sum())
    stray[short.index] = is_remark | (misplaced.any(axis=1) & (values == 0)) | ~is_value.any(axis=1)
    return stray


def _cells(lines: list[str], delimiter: str) -> list[list[str]]:
    if delimiter == " ":
        return [[cell.strip('"') for cell in line.split()] for line in lines]
    return [next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), []) for line in lines]


def _find_shape(head: list[str], options: ReadOptions) -> _Shape:
    """The delimiter that yields a header, or else the most numbers; and the lines where header and data start."""
    if (given := options.delimiter and {"tab": "\t", "\\t": "\t"}.get(options.delimiter, options.delimiter)) and len(
        given
    ) > 1:
        raise InputError(f"delimiter must be one character, or `tab`, not {given!r}.")

    def share(cells: list[str]) -> float:
        filled = [cell for cell in cells if cell.strip()]
        return sum(bool(_NUMBER.fullmatch(cell)) for cell in filled) / max(len(filled), 1)

    def fit(delimiter: str) -> tuple[int, float]:
        rows = _cells(head, delimiter)
        named = max((_names_roles(cells, options) for cells in rows[:50]), default=0)
        return named, sum(share(cells) for cells in rows if cells[1:])

    delimiter = given or max("\t;,| ", key=fit)
    rows = _cells(head, delimiter)
    named = {
        i: roles for i, cells in enumerate(rows[:50]) if share(cells) < 0.5 and (roles := _names_roles(cells, options))
    }
    header = max(
        named, key=lambda i: (named[i], named[i] == 1 and len(rows[i])), default=None
    )  # a title may say "state"
    first = next((i for i, cells in enumerate(rows) if share(cells) >= 0.5 and i > (header or -1)), len(rows))
    width = max(map(len, rows[first:]), default=0)
    if header is None:  # only to name the columns in the error, unless there are none
        header = next((i for i in reversed(range(first)) if 2 * len(rows[i]) > width and any(rows[i])), None)
    if header is None:
        used = max((i + 1 for cells in rows[first:] for i, cell in enumerate(cells) if cell), default=0)
        names, skip = [str(i) for i in range(used)], first
    else:
        names, skip = [cell.strip() for cell in rows[header]], header + 1
        names[0] = names[0].lstrip("#\ufeff ")  # np.savetxt writes its header as a comment
        if delimiter == " " and not names[0]:
            del names[0]
        while names and not names[-1]:
            names.pop()
    if max(width, len(names)) > MAX_WIDTH:
        raise InputError(f"There are more columns than the limit of {MAX_WIDTH:,}.")
    return _Shape(delimiter, names, skip, header is not None, max(width, len(names), 1))


def _names_roles(cells: list[str], options: ReadOptions) -> int:
    """2 if the cells name observations and actions, 1 if they name only observations, and otherwise 0."""
    if not 1 < len(cells) <= MAX_WIDTH or all(_NUMBER.fullmatch(cell) for cell in cells):
        return 0
    try:
        return 1 + ("action" in assign_roles([cell.strip("#\ufeff ") for cell in cells], options))
    except InputError:
        return 0


def _frame(text: IO[str], shape: _Shape, decimal: str, lines: int | None = None) -> pd.DataFrame:
    """The rows that are not blank, indexed by their line in the file."""
    text.seek(0)
    for _ in range(shape.skip):
        text.readline()
    try:
        frame = pd.read_csv(
            text,
            sep=r"\s+" if shape.delimiter == " " else shape.delimiter,
            header=None,
            names=range(shape.width),
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            decimal=decimal,
            nrows=lines,
        )
    except pd.errors.ParserError as error:
        cause = re.sub(r"line (\d+)", lambda found: f"line {int(found[1]) + shape.skip}", str(error).split(": ")[-1])
        raise InputError(f"{cause.strip()}. Check that line's delimiters and quotes.") from None
    frame.index += shape.skip + 1
    return frame.dropna(how="all").set_axis(shape.names + [""] * (shape.width - len(shape.names)), axis=1)


def _decimal_mark(columns: pd.DataFrame) -> str:
    """A comma, if some value can only be read that way. 1,234 alone could be either, so we ask."""
    doubtful = None
    for _, column in columns.items():
        if column.dtype.kind == "O":
            cells = column.astype(str).str.strip()
            commas = cells[cells.str.fullmatch(r"[-+]?[\d.]*,\d+([eE][-+]?\d+)?")]
            if not commas.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
                return ","
            doubtful = commas if len(commas) else doubtful
    if doubtful is not None:
        raise InputError(
            f"Line {doubtful.index[0]}, column {doubtful.name!r}: is the comma in {doubtful.iloc[0]!r} a decimal mark? "
            "If so use --decimal ','; if it groups thousands, use --decimal '.'."
        )
    return "."


def _parse(cells: pd.Series, decimal: str) -> np.ndarray:
    """A column that the parser took for text: decimal commas, grouped digits, words for flags, or a vector a cell."""
    text = cells.fillna("").astype(str).str.strip()
    if text.str.match(r"[\[(]").all():
        vectors = text.str.replace(r"[\[\](),]", " ", regex=True).str.split(expand=True)
        if (short := vectors.isna().any(axis=1)).any():
            raise InputError(f"Line {short.idxmax()}, column {cells.name!r}: the vector is shorter than the others.")
        return np.column_stack([_parse(vectors[i].rename(cells.name), ".") for i in vectors])
    group = "." if decimal == "," else ","
    plain = text.str.lower().replace(_WORDS).str.replace("\u2212", "-")
    grouped = plain.str.fullmatch(f"[-+]?[1-9]\\d{{0,2}}([{group} '\u00a0\u202f]\\d{{3}})+([{decimal}]\\d*)?")
    plain = plain.mask(grouped, plain.str.replace(f"[{group} '\u00a0\u202f]", "", regex=True))
    values = pd.to_numeric(plain.str.replace(decimal, "."), errors="coerce").to_numpy(float)
    bad = (np.isnan(values) & (plain != "nan")) | plain.str.contains(group, regex=False)
    if bad.any():
        line = bad.idxmax()
        raise InputError(
            f"Line {line}, column {cells.name!r}: {text[line][:40]!r} is not a number with {decimal!r} as its decimal "
            "mark. Correct or remove the line, or see --decimal."
        )
    return narrowed(values)
