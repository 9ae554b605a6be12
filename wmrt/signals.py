"""The one way to stop: a signal becomes an exception, and waits while something must not be cut short."""

import os
import signal
import threading
import time
from collections.abc import Generator
from contextlib import contextmanager

STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(BaseException):
    """SIGTERM or SIGHUP has come."""


@contextmanager
def unwinding() -> Generator[None]:
    """For a whole program. SIGTERM and SIGHUP unwind it as Ctrl-C does, and only then end it."""

    def stop(number: int, frame: object) -> None:
        raise Stopped(number)

    for number in STOPS:
        if signal.getsignal(number) == signal.SIG_DFL:  # and not where nohup ignores it
            signal.signal(number, stop)
    try:
        yield
    except Stopped as stopped:
        signal.signal(stopped.args[0], signal.SIG_DFL)
        signal.raise_signal(stopped.args[0])


@contextmanager
def deferred() -> Generator[list[int]]:
    """Hold those signals in the yielded list until the block ends. A second Ctrl-C acts at once."""
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in STOPS if in_main}
    before = {number: each for number, each in handlers.items() if each not in (None, signal.SIG_IGN)}

    def hold(number: int, frame: object) -> None:
        if caught and number == signal.SIGINT and "WORLD_SIZE" not in os.environ:  # torchrun repeats it
            raise KeyboardInterrupt
        caught.append(number)

    for number in before:
        signal.signal(number, hold)
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if caught:
            signal.raise_signal(caught[0])


def end_with(parent: int) -> None:
    """For a worker: end when the process that started it does, even by SIGKILL."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
