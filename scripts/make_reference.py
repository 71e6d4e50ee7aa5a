"""Writes the pages under docs/reference from the code's own docstrings and defaults. Run it with no arguments."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_args

from pydantic import BaseModel

import copt
from copt.core.method import Method
from copt.core.settings import _docstrings
from copt.demos.options import ReadOptions
from copt.methods import build_method, names
from copt.methods.tasks import TaskTraits, for_task
from copt_service.experiment_keys import Experiment

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
NOTE = "<!-- Written by scripts/make_reference.py from the code. Edit the docstrings there, and run it again. -->"
GAIT = TaskTraits(None, True, 10, 10_000, False)
GOAL = TaskTraits("it is an example", True, 10, 1000, False)

CHOSEN = {
    "Demos": ("mean_return", "transitions", "split", "without_actions", "save", "load"),
    "LearnedReward": ("forward", "save", "load"),
    "Policy": ("load", "reset", "act", "description", "save"),
}
API = {
    "The package `copt`": {f"copt.{name}": CHOSEN.get(name, ()) for name in sorted(copt.__all__, key=str.lower)},
    "What training returns": {
        "copt.training.trainer.Trainer": ("evaluations", "policy", "reward", "best", "best_policy", "best_reward"),
        "copt.training.plan.Plan": ("make",),
    },
    "Environments and demonstrations": {
        "copt.envs.make_env": (),
        "copt.rollout.play.play": (),
        "copt.rollout.reward_wrapper.LearnedRewardWrapper": ("__init__",),
        "copt.demos.check.check_demos": (),
    },
    "RLlib": {
        "copt.rllib.ImitationConfig": ("imitation",),
        "copt.rllib.Imitation": ("policy", "best_policy", "reward"),
    },
    "Experiments, jobs and reports": {
        "copt_service.experiment.load_experiment": (),
        "copt_service.tuning.run_experiment": (),
        "copt_service.tuning.resume_experiment": (),
        "copt_service.jobs.Jobs": (),
        "copt_service.reports.write_report": (),
    },
}
FOR_METHODS = {
    "What a loss receives": {"copt.core.batch.Batch": (), "copt.core.steps.Context": (), "copt.core.draws.Draws": ()},
    "How a method declares its updates": {"copt.core.steps.Step": (), "copt.core.optimisers.Rule": ()},
    "The sizes of the networks": {
        "copt.core.architecture.Architecture": ("features", "actions", "pair", "present", "recorded", "for_policy")
    },
}


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A Markdown table."""
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def value(default: Any) -> str:
    """A default as it is written in YAML."""
    return f"`{default:g}`" if isinstance(default, float) else f"`{json.dumps(default).replace(chr(34), '')}`"


def hyperparameters() -> Iterator[str]:
    """The shared hyperparameters by topic, and then what each method adds or changes."""
    yield "# Hyperparameters"
    yield (
        "A hyperparameter goes under `hyperparameters` in an experiment, or on the command line:\n\n"
        "```sh\ncopt run quickstart hyperparameters.gamma=0.98\n```\n\n"
        "The defaults below are those of `copt-ail` on a CPU, for a motion that goes on. "
        "A [goal task](../manipulation.md) gets others, some of which depend on the recordings; "
        "the column shows them for ten recordings of 100 steps. "
        "Cameras, recordings without actions and many environments change a few more, and a run's `settings.json` "
        "holds every value that it used. "
        "The runs of one [stack](../experiments.md#stacks) may differ in those marked *."
    )
    ours = for_task(build_method("copt-ail"), GAIT).settings() | {"task": "auto"}

    def rows(name: str, keys: Iterable[str]) -> str:
        method = build_method(name)
        gait, goal = (for_task(method, traits).settings() | {"task": method.task} for traits in (GAIT, GOAL))
        meanings, stacks = method.descriptions(), {key for key, span in method.ranges().items() if span.stacks}
        other = {key: value(goal[key]) * (goal[key] != gait[key]) for key in gait}
        lines = [(f"`{key}`{'*' * (key in stacks)}", value(gait[key]), other[key], meanings[key]) for key in keys]
        return table(("Name", "Default", "Goal task", "Meaning"), lines)

    seen: set[str] = set()
    for part in reversed(Method.__mro__[:-1]):
        if keys := [key for key in inspect.get_annotations(part) if key in Method.names() and key not in seen]:
            seen.update(keys)
            topic = part.__name__.removesuffix("Settings").removeprefix("Method")
            yield f"## {topic}\n\n{inspect.getdoc(part)}" if topic else "## General"
            yield rows("copt-ail", keys)
    yield "## On a GPU\n\nThe default there is `size: full`, which changes these values."
    yield changes(for_task(build_method("copt-ail", device="cuda"), GAIT).settings() | {"task": "auto"}, ours)
    yield "## Each method\n\nA method has the hyperparameters above and those in its table."
    first: dict[type, str] = {}
    for name in names():
        method = build_method(name)
        settings = for_task(method, GAIT).settings() | {"task": method.task}
        yield f"### `{name}`"
        if (base := first.setdefault(type(method), name)) != name:
            yield f"It is `{base}` with these values."
            yield changes(settings, for_task(built := build_method(base), GAIT).settings() | {"task": built.task})
            continue
        if own := [key for key in method.names() if key not in seen]:
            yield rows(name, own)
        if changed := changes({key: settings[key] for key in settings if key in seen}, ours):
            yield f"It changes these shared defaults: {changed}"


def changes(settings: dict[str, Any], base: dict[str, Any]) -> str:
    """The settings that differ from `base`."""
    return ", ".join(f"`{key}: {value(own)[1:]}" for key, own in settings.items() if own != base.get(key))


def experiment_keys() -> Iterator[str]:
    """A table for each section of an experiment."""
    yield "# Experiment keys"
    yield (
        "Only `env` is required. A key such as `resources.cpus` is written in either of two ways:\n\n"
        "```yaml\nenv: dm_control/cartpole-swingup\nresources: {cpus: 1}\n```\n\n"
        "```sh\ncopt run quickstart resources.cpus=1\n```\n\n"
        "[Experiments](../experiments.md) explains them with examples. An empty default means that the key is not set."
    )
    yield from section(Experiment, "")
    yield "## Reading files\n\nThese keys go under `demos`, beside `path`. Each is also a flag of `copt demos`."
    options = [(f"`demos.{each.name}`", each.metadata["help"]) for each in fields(ReadOptions)]
    yield table(("Key", "Meaning"), ((key, f"{text[0].upper()}{text[1:]}.") for key, text in options))


def section(model: type[BaseModel], prefix: str) -> Iterator[str]:
    """The table of one section, and then those of the sections within it."""
    meanings, rows, inner = _docstrings(model), [], {}
    for name, field in model.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        shown = "" if default in (None, {}) or isinstance(default, BaseModel) or name == "name" else value(default)
        rows.append((f"`{prefix}{name}`", "required" if field.is_required() else shown, meanings.get(name, "")))
        if (within := model_in(field.annotation)) and (prefix, name) != ("tasks.TASK.", "demos"):
            inner[prefix + name + {"tasks": ".TASK", "space": ".NAME"}.get(name, "")] = within
    yield f"## `{prefix[:-1]}`" if prefix else "## The top level"
    yield table(("Key", "Default", "Meaning"), rows)
    for name, within in inner.items():
        yield from section(within, f"{name}.")


def model_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a key's type holds, however it is wrapped."""
    if isinstance(annotation, type) and not get_args(annotation):
        return annotation if issubclass(annotation, BaseModel) else None
    return next(filter(None, map(model_in, get_args(annotation))), None)


def api(title: str, introduction: str, parts: dict[str, dict[str, tuple[str, ...]]]) -> Iterator[str]:
    """Each name with its docstring. A class shows its fields and every public member, unless some are named."""
    yield f"# {title}\n\n{introduction}"
    for heading, entries in parts.items():
        yield f"## {heading}"
        for path, chosen in entries.items():
            found = resolve_name(path)
            yield f"### `{path}`"
            if not isinstance(found, type):
                yield f"`{call(found.__name__, found)}`\n\n{described(found)}"
                continue
            yield described(found)
            if not chosen and (meanings := _docstrings(found)):
                public = [name for name in inspect.get_annotations(found) if not name.startswith("_")]
                yield table(("Field", "Meaning"), ((f"`{name}`", meanings.get(name, "")) for name in public))
            for name in chosen or [name for name in vars(found) if not name.startswith("_")]:
                member = getattr(found, name, None)
                if inspect.isroutine(member) and not hasattr(member, "attrname"):
                    if text := described(member):
                        yield f"**`{call(found.__name__ if name == '__init__' else name, member)}`**\n\n{text}"
                elif isinstance(member, property) or hasattr(member, "attrname"):
                    yield (text := described(member)) and f"**`{name}`**\n\n{text}"


def call(name: str, function: Any) -> str:
    """How a function is called, without annotations."""
    signature, plain = inspect.signature(function), []
    for each in signature.parameters.values():
        literal = isinstance(each.default, str | int | float | tuple | None) or each.default is each.empty
        if each.name != "self":
            plain.append(each.replace(annotation=each.empty, default=each.default if literal else ...))
    text = str(signature.replace(parameters=plain, return_annotation=signature.empty))
    return name + text.replace("Ellipsis", "...")


def described(thing: Any) -> str:
    """A docstring as Markdown, in which the entries under `Args:` and its like are a list."""
    text = inspect.cleandoc(thing.__doc__ or "")
    text = re.sub(r"(?m)^(Args|Attributes|Returns):\n", r"\1:\n\n", text).replace("Args:", "Arguments:")
    head, mark, rest = re.split(r"(?m)(^(?:Arguments|Attributes|Returns):|\Z)", text, maxsplit=1)
    return head + mark + re.sub(r"(?m)^    (?=\S)", "", re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", rest))


def pages() -> dict[Path, str]:
    """The text of every page."""
    written = {
        "hyperparameters": hyperparameters(),
        "experiment-keys": experiment_keys(),
        "python-api": api(
            "The Python API", "[Python and RLlib](../python.md) has examples of these names in use.", API
        ),
        "batch-and-context": api(
            "`Batch` and `Context`",
            "These are the objects that [a method of your own](../adding-a-method.md) works with. In a shape, "
            "`runs` is the number of runs that are trained together, and `B` the number of rows in a batch.",
            FOR_METHODS,
        ),
    }
    return {FOLDER / f"{name}.md": "\n\n".join([NOTE, *filter(None, parts)]) + "\n" for name, parts in written.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
