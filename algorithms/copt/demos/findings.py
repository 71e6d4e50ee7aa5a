"""What a check of demonstrations found, and how its messages name options and columns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from copt.demos.dataset import Demos
from copt.demos.options import order_text
from copt.spaces import Spaces


@dataclass(frozen=True)
class Problem:
    """A reason not to train on the demonstrations as they are. The message names the repair."""

    kind: str
    message: str


@dataclass
class Report:
    """The outcome of checking demonstrations against an environment."""

    demos: Demos
    """If `ok`, ready to train on: in the environment's layout and bounds, with endings settled and doubts noted."""
    problems: list[Problem] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    """Everything else worth saying, the doubts included."""
    replay_error: float | None = None
    """The median one-step miss as a share of the step; None if replay was not possible."""
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What the check could not see, and so does not vouch for."""
    picture: str | None = None
    """The path of a picture with recorded frames beside the simulator's, if they were compared."""
    tolerated: tuple[str, ...] = ()
    """The kinds of problem that the user has accepted."""

    def problem(self, kind: str, message: str) -> None:
        """Note a problem, or a doubt if its kind is tolerated."""
        if kind in self.tolerated:
            self.doubt(f"Tolerating {kind}: {message.split('. ')[0]}.")
        else:
            self.problems.append(Problem(kind, message))

    def add(self, *problems: Problem) -> None:
        """Note each of these, as `problem` does."""
        for each in problems:
            self.problem(each.kind, each.message)

    def notice(self, message: str | None) -> None:
        """Note something for the user to see, if there is anything."""
        if message:
            self.notices.append(message)

    def doubt(self, message: str | None) -> None:
        """Like `notice`, but also stored with the demonstrations."""
        if message and message not in self.doubts:
            self.notice(message)
            self.demos = replace(self.demos, doubts=(*self.doubts, message))

    def change(self, **arrays: Any) -> None:
        """Replace arrays of the episodes."""
        self.demos = replace(self.demos, episodes=replace(self.demos.episodes, **arrays))

    @property
    def ok(self) -> bool:
        """Whether no problem was found. `unchecked` says where none could have been."""
        return not self.problems

    @property
    def doubts(self) -> tuple[str, ...]:
        """The notices that bear on results, and so are stored with the demonstrations."""
        return self.demos.doubts

    @property
    def summary(self) -> str:
        """One line with the verdict and what it rests on. It says "ok" only if nothing is unchecked or in doubt."""
        if not self.ok:
            kinds = ", ".join(dict.fromkeys(problem.kind for problem in self.problems))
            return f"failed: {kinds}. Check again after the repair, since one problem can hide another."
        doubts = f", with {len(self.doubts)} doubt{'s' * (len(self.doubts) > 1)}" if self.doubts else ""
        verdict = f"no problem found{doubts}" if self.unchecked or doubts else "ok"
        unchecked = f" Not checked: {'; '.join(self.unchecked)}." if self.unchecked else ""
        episodes = self.demos.episodes.is_start.sum()
        return (
            f"{verdict}: {episodes:,} episode{'s' * int(episodes > 1)}. Checked: {'; '.join(self.checked)}.{unchecked}"
        )


def option(name: str, value: object) -> str:
    """A read option as it is written in an experiment and on the command line."""
    return f"`{name}: {value}` under `demos` (--{name.replace('_', '-')}={value})"


def numbered(what: str, columns: Iterable[int]) -> str:
    """Such as 'action column 4' or 'action columns 0-2,5'."""
    listed = sorted(map(int, columns))
    return f"{what} column{'s' * (len(listed) > 1)} {order_text(listed)}"


def named(spaces: Spaces, columns: Iterable[int]) -> str:
    """Observation columns with the parts that they are in, such as 'observation columns 3,9 (position, velocity)'."""
    listed = list(map(int, columns))
    parts = [name for name, at in spaces.columns.items() if name and any(at.start <= j < at.stop for j in listed)]
    return numbered("observation", listed) + (f" ({', '.join(parts)})" if parts else "")
