"""The two sides that the trainer drives, wherever they run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from copt.core.agent import Progress, Weights
from copt.core.batch import Rows
from copt.rollout.evaluation import Exam, Grade, Reference, evaluate
from copt.rollout.sampler import Order, Sample, Sampler, Setup


class Learning(Protocol):
    """An `Agent`, or a stand-in that forwards to one."""

    def progress(self) -> Progress: ...
    def pretrain(self) -> Progress: ...
    def learn(self, rows: Rows, env_steps: int) -> Progress: ...
    def weights(self, *names: str) -> dict[str, Weights]: ...
    def state(self) -> Weights: ...
    def load_state(self, state: Weights) -> None: ...


@dataclass(frozen=True)
class Pending:
    """Work that has been handed out."""

    result: Callable[[], Any]
    ready: Callable[[], bool] = lambda: True


class Workers(Protocol):
    count: int

    def brief(self, setup: Setup, reference: Reference | None) -> None: ...
    def submit(self, index: int, job: Order | Exam) -> Pending: ...


class Worker:
    """Does jobs on the spot. As `Workers`, it is a pool of one in this process."""

    count = 1
    sampler: Sampler | None = None

    def brief(self, setup: Setup, reference: Reference | None) -> None:
        self.sampler, self.reference = Sampler(setup), reference

    def do(self, job: Order | Exam) -> Sample | Grade | str:
        """In a stack, an exam whose environment raises gives the cause in place of a grade."""
        assert self.sampler
        if isinstance(job, Order):
            return self.sampler.sample(job)
        failure: dict[int, str] = {}
        with self.sampler.setup.guard(failure, 0):
            return evaluate(job, self.reference)
        return failure[0]

    def submit(self, index: int, job: Order | Exam) -> Pending:
        result = self.do(job)
        return Pending(lambda: result)

    def close(self) -> None:
        if self.sampler:
            self.sampler.close()
