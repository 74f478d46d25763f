"""Handling SIGTERM and SIGHUP with the same cleanup as Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from embscale.runtime.terminal import discard_output

_TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM and SIGHUP, so that cleanups run. An ignored signal, as under nohup, stays so."""

    def raise_exit(number: int, _: Any) -> None:
        for handled in previous_handlers:  # a shell forwards SIGHUP, which must not interrupt the cleanup
            signal.signal(handled, signal.SIG_IGN)
        if number == signal.SIGHUP:
            discard_output()
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    previous_handlers = {number: signal.getsignal(number) for number in _TERMINATION_SIGNALS if is_main}
    for number in previous_handlers:
        if previous_handlers[number] != signal.SIG_IGN:
            signal.signal(number, raise_exit)
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
