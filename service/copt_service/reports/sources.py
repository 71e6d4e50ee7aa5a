"""Reading the runs that a report covers, from result folders or from MLflow."""

import json
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, JsonValue, ValidationError

from copt.errors import InputError
from copt_service.results import score

MAX_BYTES = 256 * 2**20

# A diverged run may leave NaN, infinity or a value whose square overflows. All mean "no number".
Number = Annotated[float | None, AfterValidator(lambda x: x if x is not None and math.fabs(x) < 1e100 else None)]
Series = list[tuple[Number, Number]]


class Run(BaseModel):
    """One entry of results.json. Only the first four keys are required, so other tools can write the file too."""

    env: str
    method: str
    seed: int
    status: Literal["pending", "running", "stopped", "pruned", "failed", "finished"]
    name: str = ""
    error: str | None = None
    settings: dict[str, JsonValue] = {}
    hyperparameters: dict[str, JsonValue] = {}
    env_spec: dict[str, Any] = {}
    budget: int | None = None
    num_demos: int | None = None
    demos_hash: str | None = None
    demos: str | None = None
    policy: str | None = None
    env_steps: int = 0
    wall_s: Number = None
    mean_return: Number = None
    expert_return: Number = None
    curve: Series = []
    wall_curve: list[Number] = []
    metrics: dict[str, Series] = {}

    @property
    def env_id(self) -> str:
        """`env` itself, unless the experiment gave the environment a name."""
        return str(self.env_spec.get("id", self.env))

    @property
    def score(self) -> float | None:
        return score(self.mean_return, self.expert_return)

    @property
    def complete(self) -> bool:
        """Whether this run's final return may be averaged with others'."""
        return self.status == "finished" and self.mean_return is not None

    @property
    def offline(self) -> bool:
        """Learnt without the simulator, as BC does: a level in the figures, not a curve."""
        return self.status == "finished" and self.env_steps == 0

    def evaluations(self, clock: str) -> list[tuple[float, float]]:
        """(time, mean return) in time order, where `clock` is "steps" or "minutes"."""
        points = self.curve
        if clock == "minutes":
            seconds = self.wall_curve or ([self.wall_s] if self.offline else [])
            points = [(s / 60, y) for s, (_, y) in zip(seconds, self.curve, strict=False) if s is not None]
        return sorted((x, y) for x, y in points if x is not None and y is not None)


class Results(BaseModel):
    """One experiment's results.json."""

    version: Literal[1] = 1
    name: str = ""
    selected_by_true_return: bool = False
    runs: list[Run]


def read_results(path: Path) -> Results:
    """Read a results.json, or the one in a folder."""
    file = path / "results.json" if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"There is no {file}. Name the folder that `copt run` wrote, or its results.json.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over {MAX_BYTES // 2**20} MiB, the most that a report reads. Split its runs.")
    try:
        results = Results.model_validate_json(file.read_text("utf-8-sig"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:4])) or "the whole file"
        raise InputError(f"{file} is not a results file: {where}: {first['msg']}.") from None
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {file} as a results file: {error}.") from None
    results.name = results.name or file.resolve().parent.name
    _infer_budgets(results.runs)
    return results


def _infer_budgets(runs: list[Run]) -> None:
    """Where the file states no budget: a finished run reached its own, and others aimed at that of their siblings."""

    def siblings(run: Run) -> str:
        return json.dumps([run.env, run.method, run.settings], sort_keys=True)

    reached = {siblings(run): run.env_steps for run in runs if run.status == "finished"}
    for run in runs:
        if run.budget is None:
            run.budget = run.env_steps if run.status == "finished" else reached.get(siblings(run))


def read_folders(paths: Iterable[Path]) -> list[Results]:
    return [read_results(path) for path in {path.resolve(): path for path in paths}.values()]


def read_mlflow(experiment: str, uri: str | None) -> tuple[list[Results], list[str]]:
    """The results attached to an MLflow experiment's parent runs, oldest first, and a note for each that has none."""
    from copt_service.tracking.experiments import download_results

    with tempfile.TemporaryDirectory() as folder:
        files, missing = download_results(experiment, uri, Path(folder))
        notes = [f"The MLflow run {name} has no results.json yet, so its runs are not here." for name in missing]
        return read_folders(files), notes
