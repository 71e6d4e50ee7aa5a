"""Tune as a scheduler only: it prints nothing and keeps no files."""

import logging
import os
import tempfile
import warnings
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from ray import tune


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
        stack.enter_context(patch.dict(os.environ, settings))
        # Ray prints each lost worker whatever `log_to_driver` says. Callbacks hear of those that matter.
        stack.enter_context(patch("ray._private.worker.print_to_stdstream", lambda *args, **kwargs: None))
        # Its usage tags would import MLflow, which takes seconds and is the sender process's business.
        stack.enter_context(patch("ray.air._internal.usage.tag_callbacks"))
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
