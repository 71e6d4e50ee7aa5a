"""Checks each task's environment, demonstrations and starting policy, and keeps copies in the output folder."""

import hashlib
import tempfile
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from copt.core.policy import Policy
from copt.demos.check import prepare_demos
from copt.demos.dataset import TERMINATED, Demos
from copt.demos.marks import mark_checked
from copt.envs import make_env
from copt.envs.probes import hints_at_success
from copt.envs.states import can_set_state
from copt.errors import InputError
from copt.files import write_atomic
from copt.methods.tasks import TaskTraits
from copt.scores import LENGTH_TOLERANCE
from copt.spaces import Spaces
from copt.training.plan import traits_of_task
from copt_service.experiment_keys import Task

_POLICY_FILES = ("policy.json", "policy.safetensors", "reward.json", "reward.safetensors")


@dataclass
class Prepared:
    """A task that has passed its checks."""

    task: Task
    spaces: Spaces
    has_states: bool
    limit: int | None = None
    """The most steps that an episode can last."""
    hints_at_success: bool = False
    demos: Demos | None = None
    """None where no method needs any, or an expert has yet to be trained for them."""
    notices: list[str] = field(default_factory=list)
    episodes: int | None = None
    expert_return: float | None = None
    digest: str | None = None
    fingerprint: dict[str, Any] = field(default_factory=dict)
    init: Policy | None = None
    init_files: dict[str, bytes] = field(default_factory=dict)
    _traits: dict[int, TaskTraits] = field(default_factory=dict)

    @property
    def file(self) -> str:
        """Where the demonstrations go, relative to the output folder."""
        return f"demos/{self.task.stem}.npz"

    @property
    def init_folder(self) -> str:
        """Where the starting policy goes, relative to the output folder."""
        return f"init/{self.task.stem}"

    def adopt(self, demos: Demos) -> None:
        """Take these as the task's demonstrations."""
        if demos.has_actions and self.task.demos.ignores_actions:  # an expert's, since a file's were never read
            demos = mark_checked(demos.without_actions(), self.task.spec)
        self.demos, self.episodes = demos, len(demos.episodes)
        self.expert_return, self.digest = demos.mean_return, demos.digest()
        self.has_states &= demos.episodes.state is not None

    def traits(self, count: int) -> TaskTraits:
        """What the defaults depend on, given the first `count` demonstrations.

        An expert that has yet to be trained will be recorded over whole episodes, as a gait is.
        """
        if self.demos is None:
            known: dict[str, Any] = {"pixels": self.spaces.pixels, "has_actions": not self.task.demos.ignores_actions}
            return TaskTraits(None, not self.spaces.discrete, count, count * (self.limit or 1), False, **known)
        if count not in self._traits:
            self._traits[count] = traits_of_task(self.demos.split(count)[0], self.spaces, self.hints_at_success)
        return self._traits[count]

    def facts(self) -> dict[str, Any]:
        """What results.json says of this task in each of its runs."""
        facts: dict[str, Any] = {"expert_return": self.expert_return, "episode_limit": self.limit}
        if self.demos is not None and self.limit:
            steps, ending = self.demos.episodes.steps, self.demos.episodes.ending
            ended = (ending == TERMINATED) | (LENGTH_TOLERANCE * steps >= self.limit)
            facts |= {"expert_steps": float(steps.mean()), "expert_ended": bool(ended.mean() >= 0.9)}
        if self.init:
            facts |= {
                "init": self.task.init,
                "init_hash": hashlib.sha256(self.init_files[_POLICY_FILES[1]]).hexdigest(),
            }
        return facts

    def store(self, out: Path) -> None:
        """Write the copies that trials read, and that resuming relies on."""
        if self.demos is not None and not (out / self.file).exists():
            self.demos.save(out / self.file)
        if self.demos is not None and self.demos.episodes.frames is not None:
            episodes = replace(self.demos.episodes, frames=_on_disk(self.demos.episodes.frames, out))
            self.demos = replace(self.demos, episodes=episodes).marked_checked(self.demos.checked)
        if not (out / self.init_folder / _POLICY_FILES[0]).exists():
            for name in reversed(self.init_files):  # the file that marks the copy as whole comes last
                write_atomic(out / self.init_folder / name, self.init_files[name])


def prepare(task: Task, *, needs_demos: bool, out: Path | None = None) -> Prepared:
    """Build the environment, and read demonstrations and policy: the copies in `out` if any, else the sources."""
    with closing(make_env(task.spec)) as env:
        prepared = Prepared(task, env.spaces, can_set_state(env), env.limit)
        prepared.hints_at_success = bool(task.spec.success) or hints_at_success(env)
    if task.init:
        copied = out is not None and (out / prepared.init_folder / _POLICY_FILES[0]).exists()
        _read_init(prepared, out / prepared.init_folder if out and copied else Path(task.init))
    wanted = max(task.num_demos or [0])
    if out is not None and (out / prepared.file).exists():
        prepared.adopt(Demos.load(out / prepared.file))
    elif task.demos.expert and needs_demos:
        prepared.episodes = max(task.demos.expert.episodes, wanted)
    elif task.demos.path or needs_demos:
        demos, prepared.notices = prepare_demos(task.demos.path, task.spec, task.demos.read_options(), wanted or None)
        prepared.adopt(demos)
    return prepared


def _on_disk(frames: np.ndarray, folder: Path) -> np.ndarray:
    """The same frames in a nameless file. Trials load their own, so the driver should not hold them in memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        frames.tofile(file)
        return np.memmap(file, frames.dtype, "r", shape=frames.shape)


def _read_init(prepared: Prepared, path: Path) -> None:
    folder = path.parent if path.is_file() else path
    try:
        prepared.init = Policy.load(folder)
    except InputError as error:
        raise InputError(f"init: {error}") from None
    prepared.init_files = {name: (folder / name).read_bytes() for name in _POLICY_FILES if (folder / name).exists()}
