"""The condition on which a run ends before its budget."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isfinite

from copt.demos.dataset import Demos
from copt.errors import InputError, unknown
from copt.rollout.evaluation import Evaluation
from copt.scores import LENGTH_TOLERANCE, score


@dataclass(frozen=True)
class StopCondition:
    """Targets for `success_rate` and `score`, all of which an evaluation has to reach."""

    targets: dict[str, float]
    expert_return: float | None
    expert_steps: float

    @classmethod
    def make(cls, targets: Mapping[str, float], demos: Demos | None, limit: int, has_success: bool) -> "StopCondition":
        """Refuse targets that could never be judged. `limit` is the environment's time limit."""
        for name, value in targets.items():
            if name not in ("success_rate", "score"):
                raise unknown("condition to stop on", name, ("success_rate", "score"))
            if not (isinstance(value, int | float) and isfinite(value)) or (name != "score" and not 0 < value <= 1):
                raise InputError(f"stop.{name} cannot be {value!r}. Give a number, such as 0.9.")
        if "success_rate" in targets and not has_success:
            raise InputError("stop.success_rate needs an environment that reports success. Set env.success to its key.")
        expert_return, steps = (demos.mean_return, float(demos.episodes.steps.mean())) if demos else (None, 0.0)
        if "score" in targets and not expert_return:
            raise InputError("stop.score needs demonstrations with rewards to compare with. Use stop.success_rate.")
        if "score" in targets and steps > LENGTH_TOLERANCE * limit:
            raise InputError(
                f"stop.score cannot compare episodes of at most {limit} steps with demonstrations of {steps:.0f}. "
                "Raise max_episode_steps."
            )
        return cls(dict(targets), expert_return, steps)

    def met_by(self, evaluation: Evaluation) -> bool:
        """Episodes that merely go on for longer than the demonstrations have no score."""
        longer = evaluation.metrics["eval/episode_steps"] > LENGTH_TOLERANCE * self.expert_steps
        comparable = evaluation.terminations or not longer
        reached = {
            "success_rate": evaluation.success_rate,
            "score": score(evaluation.mean_return, self.expert_return) if comparable else None,
        }
        return all((value := reached[name]) is not None and value >= target for name, target in self.targets.items())
