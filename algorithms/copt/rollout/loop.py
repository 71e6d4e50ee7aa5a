"""The one rollout loop, which training, evaluation and recording all run."""

from collections.abc import Callable, Iterator

import numpy as np

from copt.envs.simulators import Simulator, Transitions


class Observer:
    """Is told of every step of a rollout. This one does nothing with it."""

    def opened(self, simulator: Simulator) -> None:
        """A simulator has been built."""

    def before_step(self, simulator: Simulator, acting: np.ndarray) -> None:
        """The slots in the mask `acting` are about to act. Those whose `steps` are 0 are starting an episode."""

    def after_step(self, simulator: Simulator, transitions: Transitions) -> None:
        """These slots have stepped, and none has been reset since."""


def rollout(
    simulator: Simulator,
    act: Callable[[np.ndarray], np.ndarray],
    wanted: Callable[[], np.ndarray],
    observer: Observer | None = None,
) -> Iterator[Transitions]:
    """Step the simulator for as long as the mask `wanted()` holds any slot, and yield each step.

    `act` takes the mask of the slots that act, and returns an action for every slot. Between two steps the caller may
    reset the slots whose episodes have ended.
    """
    while (asked := wanted()).any():
        acting = simulator.acting(asked)
        if observer:
            observer.before_step(simulator, acting)
        transitions = simulator.step(act(acting), acting)
        if observer:
            observer.after_step(simulator, transitions)
        yield transitions
