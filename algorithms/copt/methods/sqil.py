"""SQIL (Reddy et al., 2020): reward 1 on the expert's rows and 0 on the learner's."""

from dataclasses import dataclass, replace

from torch import Tensor

from copt.core.batch import Batch
from copt.core.method import Method
from copt.core.steps import Networks
from copt.methods.presets import PUBLISHED


@dataclass(frozen=True, kw_only=True)
class Sqil(Method):
    """Soft actor-critic on constant rewards, with nothing else to learn."""

    def reward(self, nets: Networks, batch: Batch) -> Tensor:
        return batch.expert


METHODS = {"sqil": Sqil(), "sqil-paper": replace(Sqil(**PUBLISHED), critics=2)}
