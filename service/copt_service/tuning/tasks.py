"""Checks each task's environment and demonstrations, and keeps a prepared copy of the latter in the output folder."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from copt.demos.check import prepare_demos
from copt.demos.dataset import Demos
from copt.envs import make_env, spaces_of
from copt.envs.states import can_set_state
from copt.spaces import Spaces
from copt_service.experiment import Task
from copt_service.output import file_safe


@dataclass
class Prepared:
    """A task that has passed its checks."""

    task: Task
    spaces: Spaces
    has_states: bool
    demos: Demos | None = None
    """Held only until `store` has written them."""
    notices: list[str] = field(default_factory=list)
    episodes: int | None = None
    expert_return: float | None = None
    digest: str | None = None

    @property
    def file(self) -> str:
        """Where the demonstrations go, relative to the output folder."""
        return f"demos/{file_safe(self.task.name)}.npz"

    def adopt(self, demos: Demos) -> None:
        self.demos, self.episodes = demos, len(demos.episodes)
        self.expert_return, self.digest = demos.mean_return, demos.digest()
        self.has_states &= demos.episodes.state is not None

    def store(self, out: Path) -> None:
        if self.demos is not None and not (out / self.file).exists():
            self.demos.save(out / self.file)
        self.demos = None


def prepare(task: Task, *, needs_demos: bool, out: Path | None = None) -> Prepared:
    """Build the environment once, and read the demonstrations: the copy in `out` if there is one, else their source."""
    with closing(make_env(task.spec)) as env:
        prepared = Prepared(task, spaces_of(env), can_set_state(env))
    wanted = max(task.num_demos or [0])
    if out is not None and (out / prepared.file).exists():
        prepared.adopt(Demos.load(out / prepared.file))
    elif task.demos.expert and needs_demos:
        prepared.episodes = max(task.demos.expert.episodes, wanted)
    elif task.demos.path or needs_demos:
        path = Path(task.demos.path) if task.demos.path else None
        demos, prepared.notices = prepare_demos(path, task.spec, task.demos.read_options(), wanted or None)
        prepared.adopt(demos)
    return prepared
