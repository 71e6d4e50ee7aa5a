"""What Ctrl-C, SIGTERM and a closed terminal do while an experiment runs."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Event, current_thread, main_thread
from typing import Any

ECHO_S = 0.05
"""`timeout` and some schedulers signal both a process and its group, which is one request and not two."""


@contextmanager
def handled_by(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with ExitStack() as stack:
        if current_thread() is main_thread():
            for number in [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (not under_nohup):
                stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


@contextmanager
def stop_signals() -> Iterator[Event]:
    """An event that any of the three sets. A Ctrl-C or SIGTERM after that raises KeyboardInterrupt."""
    stop, first_at = Event(), 0.0

    def handle(number: int, frame: Any) -> None:
        nonlocal first_at
        if not stop.is_set():
            first_at = time.monotonic()
            stop.set()
        elif number != signal.SIGHUP and time.monotonic() - first_at > ECHO_S:
            raise KeyboardInterrupt

    with handled_by(handle):
        yield stop
