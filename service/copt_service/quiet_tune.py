"""Tune as a scheduler only: it prints no progress and keeps no files."""

import logging
import tempfile
import warnings
from contextlib import ExitStack
from typing import Any

from ray import tune

from copt.rllib.embedded import environment


def run_quietly(trainable: Any, *, max_pending: int | None = None, **options: Any) -> tune.ExperimentAnalysis:
    """`tune.run(trainable, **options)`. A failed trial does not raise, and Ctrl-C is left to the caller.

    `max_pending` bounds the trials that wait for resources, which is what an autoscaler sees as demand.
    `Tuner` is not used because it pickles the callbacks.
    """
    settings = {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),  # Tune's own state is never restored
        "TUNE_MAX_PENDING_TRIALS_PG": str(max_pending or "auto"),
        "RAY_CHDIR_TO_TRIAL_DIR": "0",  # the user's environment may open files by relative paths
        "RAY_AIR_NEW_OUTPUT": "0",  # the newer reporter prints even at verbosity 0
    }
    logger = logging.getLogger("ray")
    with ExitStack() as stack:
        stack.enter_context(environment(settings))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        for quiet in (logger, logger.getChild("tune")):
            stack.callback(quiet.setLevel, quiet.level)
            quiet.setLevel(logging.CRITICAL)
        return tune.run(
            trainable,
            name="copt",
            storage_path=stack.enter_context(tempfile.TemporaryDirectory(prefix="copt-tune-")),
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
            raise_on_failed_trial=False,
            **options,
        )
