"""YAML files and `key=value` overrides as people type them, turned into validated models."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from importlib.resources import files
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from copt.errors import InputError, unknown

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000  # with every alias written out

_TOO_LARGE = f"it exceeds the limit of {MAX_VALUES:,} values and {MAX_DEPTH} levels, aliases included"
_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?$")
Model = TypeVar("Model", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """Plain data with decimal numbers. Stock PyYAML reads 5e4 as text, 010 as 8, 1:30 as 90, and dates."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    yaml_constructors = {  # noqa: RUF012
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.removeprefix(_TAG) in ("bool", "null", "int", "float", "str", "seq", "map")
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _number(text: str) -> int | float:
    if not set(text) & set(".eE"):
        return int(text)
    value = float(text)
    return int(value) if "e" in text.lower() and value.is_integer() and abs(value) < 2**53 else value


_Loader.add_implicit_resolver("!number", _NUMBER, list("-+.0123456789"))
_Loader.add_constructor("!number", lambda _, node: _number(node.value))


def _check_limits(root: yaml.Node | None) -> None:
    """Measure the document before anything is built, counting an alias as what it stands for."""
    pending, total = [(root, 1)], 1
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            children = list(chain(*node.value)) if isinstance(node, yaml.MappingNode) else node.value
            pending += [(child, depth + 1) for child in children]
            if (total := total + len(children)) > MAX_VALUES or depth > MAX_DEPTH:
                raise ValueError(_TOO_LARGE)


def _parse(source: str | bytes) -> Any:
    try:
        _check_limits(yaml.compose(source, _Loader))
    except RecursionError:
        raise ValueError(_TOO_LARGE) from None
    return yaml.load(source, _Loader)


def presets(folder: str = "") -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("copt_configs")), folder).glob("*.yaml"))}


def find_file(source: str | Path) -> Path:
    """The file at `source`, or else the preset of that name."""
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if preset := presets().get(str(source).lower()):
        return preset
    if path.is_dir():
        raise InputError(f"{source} is a folder. Name a YAML file, or carry on with `copt resume {source}`.")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"There is no file {source}. Check the path, or name a preset: {', '.join(presets())}.")
    raise unknown("file or preset", str(source), presets())


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML (or JSON) file."""
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
        if len(source) > MAX_BYTES:
            raise ValueError(f"it exceeds the limit of {MAX_BYTES // 1024} KiB")
        data = _parse(source)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces, not tabs" if "\\t" in str(error.problem) else "Correct the YAML there"
        raise InputError(f"{path}{line}: {error.problem}. {fix}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, KeyError) as error:  # the last two also from a wrong tag, as in `!!int x`
        raise InputError(f"Cannot read {path}: {error}.") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold `key: value` lines, with a space after each colon.")
    return data


def key_form(key: object) -> str:
    """Our keys are spelt in lower case with underscores; `Env-Steps` means `env_steps`."""
    return re.sub(r"[-\s]+", "_", str(key).strip().lower())


def respelt(data: dict[Any, Any]) -> dict[str, Any]:
    """`data` with its keys in our spelling."""
    result: dict[str, Any] = {}
    for key, value in data.items():
        if key_form(key) in result:
            raise InputError(f"{key!r} is given twice. Remove one.")
        result[key_form(key)] = value
    return result


def parse_override(override: str) -> tuple[list[str], Any]:
    """`a.b=value` as its keys and value. What is not a number, a truth value, null, a list or a mapping stays text."""
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise InputError(f"Cannot read the override {override!r}. Write key=value or section.key=value.")
    if keys != ["name"] and (re.fullmatch(r"[-+.\w~]*", text) or text.startswith(("[", "{"))):
        try:
            return keys, _parse(text) if text != "-" else text
        except (yaml.YAMLError, ValueError, KeyError):
            pass  # such as {task}.npz
    return keys, text


def set_key(data: dict[str, Any], keys: Sequence[str], value: Any) -> None:
    """Set a nested key, under whatever spelling it already has. A list of mappings gets it in each."""
    first, *rest = keys
    key = next((known for known in data if key_form(known) == key_form(first)), first)
    if not rest:
        data[key] = value
        return
    # A copy, because YAML aliases share one object between sections.
    data[key] = section = deepcopy(data[key]) if data.get(key) is not None else {}
    for item in section if isinstance(section, list) else [section]:
        if not isinstance(item, dict):
            raise InputError(f"Cannot set {'.'.join(keys)}: {key} is a value, not a section. Write {key}=VALUE.")
        set_key(item, rest, value)


def apply_overrides(data: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    data = dict(data)
    for override in overrides:
        set_key(data, *parse_override(override))
    return data


def listed(value: Any) -> Any:
    """One value, or `a,b,c`, as a list."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list | tuple) else [value]


def distinct(values: list[Any]) -> list[Any]:
    for value, count in Counter(map(repr, values)).items():
        if count > 1:
            raise ValueError(f"{value} is listed twice. Remove one")
    return values


def _expand_ranges(value: Any) -> list[Any]:
    seeds: list[Any] = []
    for item in listed(value):
        span = re.fullmatch(r"(\d{1,10}) ?(?:\.\.|-) ?(\d{1,10})", str(item))
        if span and int(span[1]) > int(span[2]):
            raise ValueError(f"{item} counts down. Write FIRST..LAST")
        seeds += range(int(span[1]), int(span[2]) + 1)[:MAX_VALUES] if span else [item]
        if len(seeds) >= MAX_VALUES:
            raise ValueError(f"list fewer than {MAX_VALUES:,} seeds")
    return seeds


# Pydantic would take `yes` for 1.
_Integer = Annotated[int, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]
Whole = Annotated[_Integer, Field(ge=0, le=10**12)]
Count = Annotated[_Integer, Field(ge=1, le=10**12)]
Seed = Annotated[_Integer, Field(ge=0, lt=2**31)]
Seeds = Annotated[list[Seed], Field(min_length=1), BeforeValidator(_expand_ranges), AfterValidator(distinct)]
Lowered = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class Section(BaseModel):
    """A mapping of known keys. A key with nothing after it keeps its default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def from_shorthand(cls, value: Any) -> Any:
        """The mapping that a bare value stands for."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, cls) or not isinstance(data := cls.from_shorthand(data), dict):
            return data
        data = respelt(data)
        for key in data:
            if key not in cls.model_fields and cls.model_config.get("extra") == "forbid":
                if homes := [f"'{name}.{key}'" for name, section in cls._sections() if key in section.model_fields]:
                    raise InputError(f"Unknown key {key!r}. Did you mean {' or '.join(homes)}?")
                raise unknown("key", key, cls.model_fields)
        fields = cls.model_fields
        return {k: v for k, v in data.items() if v is not None or k not in fields or fields[k].default is None}

    @classmethod
    def _sections(cls) -> Iterator[tuple[str, type["Section"]]]:
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                yield name, type(field.default)


def validated(model: type[Model], data: Any) -> Model:
    """`data` as `model`, or an InputError that names the key and the fix."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def describe(error: ValidationError) -> str:
    lines = []
    for problem in error.errors(include_url=False)[:5]:
        where = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] == "value_error":
            text = str(problem["ctx"]["error"])
        elif problem["type"] == "int_parsing":
            text = f"{problem['input']!r:.80} is not a whole number. Write digits, as in 50000, 50_000 or 5e4"
        elif problem["type"] == "missing":
            text = f"this key is required. Add it to the file, or give {where}=VALUE"
        elif problem["type"] in ("model_type", "dict_type"):
            text = f"expected indented `key: value` lines, not {problem['input']!r:.80}"
        else:
            text = f"{problem['msg'].replace('Input should', 'should')}, not {problem['input']!r:.80}"
        lines.append((f"{where}: {text}" if where else text) + ("" if text.endswith((".", "?")) else "."))
    return "\n".join(dict.fromkeys(lines))
