"""Loading an experiment: how a file and its overrides become one validated model."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from copt.redaction import remember, secrets_in
from copt_service.experiment_keys import DemoSource, Env, Experiment, Resources
from copt_service.yaml_input import (
    find_file,
    key_form,
    listed,
    parse_override,
    read_yaml,
    respelt,
    set_key,
    validated,
)

__all__ = ["Experiment", "Resources", "load_experiment", "overridden", "secret_of"]


def load_experiment(source: str | Path, overrides: Sequence[str] = ()) -> Experiment:
    """The experiment in a YAML file or a preset. Paths count from the file, and those in overrides from here."""
    path = find_file(source)
    folder = path.absolute().parent if path == Path(source).expanduser() else Path.cwd()
    data = _spelt_out(read_yaml(path), folder)
    if data.get("name") is None:
        data["name"] = path.stem
    changed = {key_form(parse_override(override)[0][0]) for override in overrides}
    if path != Path(source).expanduser() and changed & {"env", "demos", "method", "env_steps", "search", "stop"}:
        data.pop("stop", None)  # a preset's target was chosen for its own task, method and budget
    experiment = overridden(data, overrides)
    experiment.code = experiment.code or _code_folder(experiment, [folder, Path.cwd()])
    return experiment


def overridden(data: dict[str, Any], overrides: Sequence[str]) -> Experiment:
    """`data` after the overrides. One that sets a key for the whole experiment also replaces each task's exception."""
    parsed = [parse_override(override) for override in overrides]
    whole = {key_form(keys[0]) for keys, _ in parsed if len(keys) == 1}
    data = _spelt_out(data, Path.cwd())
    for values in _mappings(data.get("tasks")):
        for key in whole:
            values.pop(key, None)
    exceptions = set(data["tasks"]) if isinstance(data.get("tasks"), dict) else set()
    for keys, value in parsed:
        set_key(data, keys, value)
        data = _spelt_out(data, Path.cwd())
    remember(data)
    if "env" in whole and isinstance(data.get("tasks"), dict):  # a preset run on some of its tasks
        envs = validated(Experiment, data | {"tasks": {}}).env
        kept = {name.lower() for env in envs for name in (env.id, env.task)}
        data["tasks"] = {k: v for k, v in data["tasks"].items() if k not in exceptions or str(k).lower() in kept}
    return validated(Experiment, data)


def secret_of(override: str) -> tuple[str, Any] | None:
    """The dotted key and the value of an override that gives a secret, as `env.kwargs.token=...` does."""
    keys, value = parse_override(override)
    nested: dict[str, Any] = {}
    set_key(nested, keys, value)
    return (key, value) if (key := ".".join(keys)) in secrets_in(nested) else None


def _mappings(section: Any) -> list[dict[str, Any]]:
    return [value for value in section.values() if isinstance(value, dict)] if isinstance(section, dict) else []


def _spelt_out(data: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`data` with shorthands expanded, so that overrides can reach into them, and with absolute paths."""

    def absolute(path: Any) -> Any:
        if isinstance(path, list):
            return [absolute(item) for item in path]
        return str(folder / Path(path).expanduser()) if path and isinstance(path, str) and "://" not in path else path

    def with_paths(section: Any) -> Any:
        if not isinstance(section, dict):
            return section
        section = respelt(section)
        for key in section.keys() & {"path", "code", "init"}:
            section[key] = absolute(section[key])
        for key in section.keys() & {"demos", "checkpoints"}:
            source = DemoSource.from_shorthand(section[key])
            if key == "demos" and isinstance(source, dict) and "path" in (source := respelt(source)):
                source["path"] = _several(source["path"], folder)
            section[key] = with_paths(source)
        return section

    data = with_paths(data)
    if isinstance(data.get("tasks"), dict):
        data["tasks"] = {task: with_paths(values) for task, values in data["tasks"].items()}
    if data.get("env") is not None:
        data["env"] = [Env.from_shorthand(env) for env in listed(data["env"])]
    return data


def _several(path: Any, folder: Path) -> Any:
    """`a.npz,b.npz` as a list, unless the commas belong to the name of one file."""
    if not isinstance(path, str) or "," not in path or os.path.exists(folder / path):
        return path
    parts = listed(path)
    return parts if all(Path(part).suffix or os.path.exists(folder / part) for part in parts) else path


def _code_folder(experiment: Experiment, folders: list[Path]) -> str | None:
    """The first of `folders` that holds a module which the experiment names as `module:...`."""
    names = [env.id for env in experiment.env] + experiment.method
    modules = [name.partition(":")[0].partition(".")[0] for name in names if ":" in name]
    for folder in folders:
        if any((folder / f"{module}.py").is_file() or any((folder / module).glob("*.py")) for module in modules):
            return str(folder)
    return None
