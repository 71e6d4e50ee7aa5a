"""settings.json: an experiment with its trials, their resources and their full hyperparameters."""

import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from copt import migrations
from copt.redaction import masked, secrets_in
from copt_service import credentials
from copt_service.experiment_keys import Experiment
from copt_service.output import file_safe, write_json
from copt_service.tuning.resources import Layout
from copt_service.tuning.storage import Folder, Store, open_store

VERSION = 2
FileName = Annotated[str, Field(pattern=re.compile(r"\A\w[\w.+-]*\Z"))]


class RunPlan(BaseModel):
    """One method with one setting and one seed."""

    name: FileName
    method: str
    seed: int
    settings: dict[str, Any]
    """The swept values."""
    hyperparameters: dict[str, Any]
    """All of them, so that resuming does not depend on a later version's defaults."""


class TrialPlan(BaseModel):
    """One Tune trial: a run, or a stack of them."""

    name: FileName
    task: str
    num_demos: int | None
    env_steps: int
    """The budget; 0 for a method that does not interact."""
    interacts: bool
    eval_every: int
    layout: Layout
    runs: list[RunPlan] = Field(min_length=1)


class TaskRecord(BaseModel):
    """What is known of a task from when its runs began."""

    name: str
    stem: FileName
    """Its name in `demos/` and `init/`."""
    fingerprint: dict[str, Any] | None = None
    """How the environment behaved, as `copt.envs.fingerprint` describes it."""


class Home(BaseModel):
    """The folder that an experiment ran in. Renaming a folder keeps its inode, and copying it does not."""

    path: str
    inode: int

    @classmethod
    def of(cls, out: Path) -> Self:
        return cls(path=str(out), inode=out.stat().st_ino)


class ExperimentPlan(BaseModel):
    """Everything that decides what an experiment trains."""

    version: int = VERSION
    id: FileName = Field(default_factory=lambda: new_id())
    """Tells this experiment's checkpoints from others' under the same `checkpoints.path`."""
    home: Home | None = None
    experiment: Experiment
    tasks: list[TaskRecord] = Field(default_factory=list)
    trials: list[TrialPlan]

    def store(self, out: Path) -> Store:
        """Where the checkpoints go."""
        path = self.experiment.checkpoints.path
        return open_store(path, f"{file_safe(self.experiment.name)}-{self.id}") if path else Folder(out / "checkpoints")

    def write(self, out: Path) -> None:
        """Write settings.json, with `***` for each secret."""
        document = self.model_dump(mode="json")
        document["experiment"] = masked(document["experiment"])
        for trial in document["trials"]:
            for run in trial["runs"]:
                run["hyperparameters"] = masked(run["hyperparameters"])
        write_json(out / "settings.json", document)

    def keep_secrets(self) -> None:
        """Put the secrets where resuming on this machine finds them."""
        credentials.keep(self.id, secrets_in(self.experiment.model_dump(mode="json")))


def new_id() -> str:
    return secrets.token_hex(6)


def upgraded(document: Mapping[str, Any], experiment: Experiment) -> dict[str, Any]:
    """A stored plan in today's form. A newer hyperparameter takes the value that leaves training as it was."""
    trials = [
        trial
        | {"runs": [run | {"hyperparameters": migrations.hyperparameters(run["hyperparameters"])} for run in runs]}
        for trial in document["trials"]
        for runs in [trial["runs"]]
    ]
    first_tasks = [{"name": env.task, "stem": file_safe(env.task)} for env in experiment.env]
    return {"tasks": first_tasks, **document, "version": VERSION, "experiment": experiment, "trials": trials}
