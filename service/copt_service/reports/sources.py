"""Reading the runs that a report covers, from result folders or from MLflow."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, JsonValue, ValidationError

from copt.errors import InputError
from copt.redaction import masked
from copt.scores import score
from copt_service.results import series

MAX_BYTES = 256 * 2**20

# A diverged run may leave NaN, infinity or a value whose square overflows. All mean "no number".
Number = Annotated[float | None, AfterValidator(lambda x: x if x is not None and math.fabs(x) < 1e100 else None)]
Series = list[tuple[Number, Number]]
Masked = AfterValidator(masked)  # version 1 held secrets in clear text, and labels quote what differs between runs


class RunResult(BaseModel):
    """One entry of results.json. Only the first four keys are required, so other tools can write the file too."""

    env: str
    method: str
    seed: int
    status: Literal["pending", "running", "stopped", "pruned", "failed", "finished"]
    name: str = ""
    experiment: str = ""
    """The name of the experiment that it was read from."""
    error: str | None = None
    settings: dict[str, JsonValue] = {}
    hyperparameters: Annotated[dict[str, JsonValue], Masked] = {}
    env_spec: Annotated[dict[str, Any], Masked] = {}
    budget: int | None = None
    num_demos: int | None = None
    demos_hash: str | None = None
    demos: str | None = None
    policy: str | None = None
    best_policy: str | None = None
    best_env_steps: int | None = None
    best_by: str | None = None
    init_hash: str | None = None
    stop: dict[str, float] | None = None
    stopped_at: int | None = None
    used_task_reward: bool = False
    doubts: list[str] = []
    notices: list[str] = []
    why_no_score: str | None = None
    success_rate: Number = None
    success_curve: Series = []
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
        return score(self.mean_return, self.reference_return)

    @property
    def reference_return(self) -> float | None:
        """The demonstrations' return, if this run's returns can be compared with it."""
        return None if self.why_no_score else self.expert_return

    @property
    def evaluated(self) -> bool:
        return self.mean_return is not None or self.success_rate is not None

    def final(self, metric: str) -> float | None:
        """The last policy's score, or its value of one of `results.METRICS`."""
        stated = {"return": self.mean_return, "success_rate": self.success_rate, "score": self.score}
        if metric in stated:
            return stated[metric]
        return points[-1][1] if (points := self.evaluations("steps", metric)) else None

    @property
    def complete(self) -> bool:
        """Whether this run's last results may be averaged with others'."""
        return self.status == "finished" and self.evaluated

    @property
    def offline(self) -> bool:
        """Learnt without the simulator, as BC does: a level in the figures, not a curve."""
        return self.status == "finished" and self.env_steps == 0 and self.stopped_at is None

    def evaluations(self, clock: str, metric: str = "return") -> list[tuple[float, float]]:
        """(time, value) of one of `results.METRICS` in time order, where `clock` is "steps" or "minutes"."""
        points: list[tuple[float, float]] = list(series(vars(self), metric))
        if clock == "minutes":
            seconds = self.wall_curve or ([self.wall_s] if self.offline else [])
            minutes = {x: s / 60 for s, (x, _) in zip(seconds, self.curve, strict=False) if s is not None}
            points = [(minutes[x], y) for x, y in points if x in minutes]
        return sorted(points)


class ExperimentResults(BaseModel):
    """One experiment's results.json."""

    version: Literal[1, 2] = 2
    name: str = ""
    selected_by_true_return: bool = False
    runs: list[RunResult]


def read_results(path: Path) -> ExperimentResults:
    """Read a results.json, or the one in a folder."""
    file = path / "results.json" if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"There is no {file}. Name the folder that `copt run` wrote, or its results.json.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over {MAX_BYTES // 2**20} MiB, the most that a report reads. Split its runs.")
    try:
        results = ExperimentResults.model_validate_json(file.read_text("utf-8-sig"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:4])) or "the whole file"
        raise InputError(f"{file} is not a results file: {where}: {first['msg']}.") from None
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {file} as a results file: {error}.") from None
    results.name = results.name or file.resolve().parent.name
    for run in results.runs:
        run.experiment = results.name
    return results


def read_folders(paths: Iterable[Path]) -> list[ExperimentResults]:
    return [read_results(path) for path in {path.resolve(): path for path in paths}.values()]


def read_mlflow(experiment: str, uri: str | None) -> tuple[list[ExperimentResults], list[str]]:
    """The results attached to an MLflow experiment's parent runs, oldest first, and a note for each that has none."""
    from copt_service.tracking.experiments import download_results

    with tempfile.TemporaryDirectory() as folder:
        files, missing = download_results(experiment, uri, Path(folder))
        notes = [f"The MLflow run {name} has no results.json yet, so its runs are not here." for name in missing]
        return read_folders(files), notes
