"""One run of `copt-ail` with default settings, in a process of its own so that starting up is timed too."""

import argparse
from pathlib import Path

from benchmarks.peers.curve import TASKS, Curve
from copt.envs import EnvSpec
from copt.local import trainer_for
from copt.methods import build_method
from copt.training.plan import DemoSource, Plan, Run

EVALUATE_EVERY = 2000
NEVER = 10**9


def train(spec: EnvSpec, demos: DemoSource, seed: int, file: Path) -> None:
    """What `copt.train` does, but round by round, so that the shared evaluation takes the place of its own."""
    plan = Plan.make([Run(build_method("copt-ail"), seed)], spec, demos, eval_every=NEVER, eval_episodes=1)
    assert plan.demos is not None and plan.demos.mean_return is not None
    trainer, curve = trainer_for(plan), Curve(spec, plan.demos.mean_return, file)
    while not (curve.reached or trainer.done):
        trainer.advance(seconds=0)
        if trainer.progress.pretrained and trainer.env_steps // EVALUATE_EVERY > curve.last.steps // EVALUATE_EVERY:
            curve.evaluate(trainer.policy().act, trainer.env_steps)
    trainer.close()
    if trainer.errors[0]:
        raise RuntimeError(trainer.errors[0])


def main() -> None:
    """Train until the target is reached or the default budget is spent, and write the curve."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("demos", type=Path)
    parser.add_argument("curve", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    args = parser.parse_args()
    train(TASKS[args.task].spec, args.demos, args.seed, args.curve)


if __name__ == "__main__":
    main()
