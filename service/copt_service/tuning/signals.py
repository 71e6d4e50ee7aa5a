"""What Ctrl-C, SIGTERM and a closed terminal do while an experiment runs."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import Event, current_thread, main_thread
from typing import Any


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
    """An event that any of the three sets. A second Ctrl-C raises KeyboardInterrupt."""
    stop = Event()

    def handle(number: int, frame: Any) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    with handled_by(handle):
        yield stop
