"""One algorithm on one MDP: what a single command runs, and one point of a sweep."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any

from copt.errors import InputError, unknown
from copt.exact import ogapi, pgapi, tabular
from copt.exact.benchmarks import BENCHMARKS
from copt.exact.files import load_mdp
from copt.exact.linear_mdp import LinearMdp
from copt.exact.mdp import Mdp
from copt.exact.settings import ALGORITHMS, Settings
from copt_service.theory.source import Source

VERSION = 1
# name -> (what refuses an MDP that the algorithm cannot take, what runs it)
RUNNERS: dict[str, tuple[Callable, Callable]] = {
    "tabular": (tabular.check_rewards, tabular.run_tabular),
    "ogapi": (ogapi.entries_per_draw, ogapi.run_ogapi),
    "pgapi": (pgapi.entries_per_draw, pgapi.run_pgapi),
}


@dataclass(frozen=True)
class Study:
    algorithm: str
    source: Source
    settings: Settings

    @classmethod
    def of(cls, algorithm: str, options: Mapping[str, Any]) -> "Study":
        """From flat options, which are the fields of `Source` and of the algorithm's settings."""
        if algorithm not in ALGORITHMS:
            raise unknown("algorithm", algorithm, ALGORITHMS)
        of_source, of_settings = ({field.name for field in fields(kind)} for kind in (Source, ALGORITHMS[algorithm]))
        for name in sorted(options.keys() - of_source - of_settings, key=str):
            raise unknown(f"{algorithm} setting", str(name), of_source | of_settings)
        source = Source(**{name: options[name] for name in of_source & options.keys()})
        return cls(
            algorithm, source, ALGORITHMS[algorithm](**{name: options[name] for name in of_settings & options.keys()})
        )

    def open(self) -> Mdp:
        """The MDP as the algorithm takes it, checked against its limits."""
        mdp = open_mdp(self.source)
        if self.algorithm != "tabular" and not isinstance(mdp, LinearMdp):
            mdp = LinearMdp.of(mdp)
        RUNNERS[self.algorithm][0](mdp)
        return mdp

    def run(self, mdp: Mdp) -> dict[str, Any]:
        """Run on what `open` gave. Returns the document that `--json` prints."""
        result = RUNNERS[self.algorithm][1](mdp, self.settings)
        return {"version": VERSION, "algorithm": self.algorithm, "settings": self.options(), **result.summary()}

    def options(self) -> dict[str, Any]:
        return {
            name: value for name, value in (asdict(self.source) | asdict(self.settings)).items() if value is not None
        }


def run_point(studies: list[Study], config: dict[str, Any]) -> dict[str, str]:
    """A sweep's Tune trial. It is here so that workers import little. Its result is text, which Tune leaves whole."""
    study = studies[config["point"]]
    return {"document": json.dumps(study.run(study.open()))}


def open_mdp(source: Source) -> Mdp:
    """A benchmark, an `.npz` file or a toy-text environment."""
    options = {name: value for name, value in asdict(source).items() if value is not None}
    name, temperature = str(options.pop("mdp")), options.pop("temperature", None)
    build = _builder(name)
    if unused := sorted(options.keys() - inspect.signature(build).parameters.keys()):
        raise InputError(f"The MDP {name!r} has no setting {' or '.join(unused)}; leave it out.")
    mdp = build(**options)
    return mdp if temperature is None else replace(mdp, temperature=temperature)


def _builder(name: str) -> Callable[..., Mdp]:
    if name in BENCHMARKS:
        return BENCHMARKS[name]
    if name.endswith(".npz"):
        return partial(load_mdp, name)
    from copt_service.theory.toy_text import toy_text, toy_text_ids  # Gymnasium takes longer to import than a run

    if name not in toy_text_ids():
        raise unknown("MDP", name, [*BENCHMARKS, *toy_text_ids(), "FILE.npz"])
    return partial(toy_text, name)
