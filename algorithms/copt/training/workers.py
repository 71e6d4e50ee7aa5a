"""The two sides that the trainer drives, wherever they run: a learner, and workers that hold the simulators."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from copt.core.agent import LearnerStatus, Weights
from copt.core.batch import Rows
from copt.core.policy import Policy
from copt.core.programs import single_thread
from copt.envs.failures import Failure
from copt.envs.simulators import Simulator, Simulators
from copt.methods.learned_reward import LearnedReward
from copt.rollout.evaluation import Evaluation, Reference, compared_rows, evaluate
from copt.rollout.loop import Observer
from copt.rollout.play import LOCK_STEP, Played, play_in
from copt.rollout.sampler import RolloutSetup, Sample, Sampler, SampleRequest


class Learner(Protocol):
    """An `Agent`, or a stand-in that forwards to one."""

    def progress(self) -> LearnerStatus: ...
    def pretrain(self) -> LearnerStatus: ...
    def learn(self, rows: Rows, env_steps: int) -> LearnerStatus: ...
    def weights(self, *names: str) -> dict[str, Weights]: ...
    def state(self) -> Weights: ...
    def load_state(self, state: Weights) -> None: ...


class PolicyEpisodes(NamedTuple):
    """Episodes for one policy to play, one for each seed."""

    policy: Policy
    reward: LearnedReward | None
    seeds: list[int]


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest:
    """The episodes of one or more policies. The result is a list with an item for each policy."""

    episodes: list[PolicyEpisodes]
    whole: bool
    """Whether these are all of a policy's episodes, so that the worker evaluates them. Otherwise it returns them."""
    slots: int | None
    """The size of the worker's simulator for training, which a vector environment has for both purposes."""


Request = SampleRequest | EvaluationRequest


@dataclass(frozen=True)
class Pending:
    """Work that has been handed out."""

    result: Callable[[], Any]
    ready: Callable[[], bool] = lambda: True


class Workers(Protocol):
    """A pool of `count` workers. A request may be repeated, since it holds everything that its result depends on."""

    count: int

    def configure(self, setup: RolloutSetup, reference: Reference | None) -> None: ...
    def submit(self, index: int, request: Request) -> Pending: ...
    def close(self) -> None: ...


class Worker:
    """Serves requests on the spot. As `Workers`, it is a pool of one in this process."""

    count = 1

    def __init__(self, training: Observer | None = None, evaluation: Observer | None = None) -> None:
        self._observers = training, evaluation
        self._simulators: Simulators | None = None

    def configure(self, setup: RolloutSetup, reference: Reference | None) -> None:
        """Start afresh with these settings. Environments are built when they are first needed."""
        self.close()
        self.setup, self.reference = setup, reference

    @single_thread()  # as on a remote runner
    def serve(self, request: Request) -> Sample | list[Evaluation] | list[list[Played]] | list[Failure]:
        """In a stack, an evaluation whose environment raises gives the failure as its result."""
        if self._simulators is None:
            self._simulators = Simulators(self.setup.spec, shared=self.setup.shared_simulator)
            self._sampler = Sampler(self.setup, self._simulators, self._observers[0])
            self._for_evaluation: Simulator | None = None
        if isinstance(request, SampleRequest):
            return self._sampler.sample(request)
        try:
            played = self._play(self._simulators, request)
        except Exception as error:
            if not self.setup.isolate:
                raise
            return [Failure.of(error)] * len(request.episodes)
        remaining = (replace(episode, info=[]) for episode in played)
        shares = [[next(remaining) for _ in seeds] for _, _, seeds in request.episodes]
        if not request.whole:
            return shares
        pairs = zip(shares, request.episodes, strict=True)
        return [evaluate(share, policy, reward, self.reference) for share, (policy, reward, _) in pairs]

    def _play(self, simulators: Simulators, request: EvaluationRequest) -> list[Played]:
        observer = self._observers[1]
        policies, seeds = zip(*((each.policy, seed) for each in request.episodes for seed in each.seeds), strict=True)
        if self._for_evaluation is None:
            self._for_evaluation = simulators.for_episodes(min(len(seeds), LOCK_STEP), request.slots)
            if observer:
                observer.opened(self._for_evaluation)
        env = self._for_evaluation.env
        # Only the learned reward's diagnostic reads images, and only those of a policy's first steps.
        wanted = [
            each.reward is not None and place * env.limit < compared_rows(env.spaces.pixels)
            for each in request.episodes
            for place in range(len(each.seeds))
        ]
        filmed = {number for number, keep in enumerate(wanted) if keep}
        return play_in(self._for_evaluation, policies, seeds, filmed=filmed, observer=observer)

    def submit(self, index: int, request: Request) -> Pending:
        """Serve the request before returning."""
        result = self.serve(request)
        return Pending(lambda: result)

    def close(self) -> None:
        """Close the environments. A later request builds new ones."""
        simulators, self._simulators = self._simulators, None
        if simulators:
            simulators.close()
