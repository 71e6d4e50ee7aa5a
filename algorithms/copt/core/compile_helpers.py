"""Processes that fill the kernel cache on spare cores, while the learner is still cloning.

A helper is a fork, so it has the learner's imports and tensors without a copy. All that comes back from it is files in
the cache. The learner builds its own kernels as it would alone, and so results do not depend on what a helper did.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

import torch

from copt.core.kernels import HELPER
from copt.core.programs import fast_maths

MOST_HELPERS = 3
_SHARED_IMPORTS = ("torch._inductor.compile_fx", "torch._inductor.standalone_compile", "torch._inductor.codegen.cpp")


def start_helpers(build: Callable[[], object], cores: int, *, one_thread: bool) -> None:
    """Call `build` in a helper for each of the learner's `cores` but one. Helpers end with this process at the latest.

    Whatever goes wrong here costs only time: the learner meets the same error later, and reports it.
    """

    def work() -> None:
        try:
            torch.set_num_threads(cores)
            with fast_maths(one_thread=one_thread):  # as in the learner, since the cache's key holds these settings
                build()
        finally:
            os._exit(0)

    if cores < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return
    # Python warns of forking beside threads. A helper uses none of the locks of Ray's, as a DataLoader's does not.
    with suppress(ImportError, OSError), warnings.catch_warnings(action="ignore"):
        for module in _SHARED_IMPORTS:
            import_module(module)
        for _ in range(min(cores - 1, MOST_HELPERS)):
            multiprocessing.get_context("fork").Process(None, _help, HELPER, (work,), daemon=True).start()


def _help(work: Callable[[], None]) -> None:
    gc.disable()  # collecting would take a tenth of the time, and copy the learner's memory
    for number in (signal.SIGINT, signal.SIGTERM):  # Ray's handlers are meant for its worker
        signal.signal(number, signal.SIG_DFL)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    # OpenMP's threads do not survive a fork, and only a new thread starts a team of its own.
    threading.Thread(target=work, daemon=True).start()
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(0)
