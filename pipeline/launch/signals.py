"""Runs a command's event loop until Ctrl-C or SIGTERM."""

import asyncio
import logging
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from actors.cluster.processes import abort

log = logging.getLogger(__name__)

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_until_signalled(work: Coroutine[Any, Any, T], stop_seconds: float | None = None) -> T:
    """Run `work`. A signal cancels it, and KeyboardInterrupt is raised once it has cleaned up.

    If the process is still there `stop_seconds` after the signal, it kills its children and exits.
    """
    try:
        return asyncio.run(_cancel_on_signal(work, stop_seconds))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        for number in STOP_SIGNALS:  # all that is left is to stop our processes, which must finish
            signal.signal(number, signal.SIG_IGN)


async def _cancel_on_signal(work: Coroutine[Any, Any, T], stop_seconds: float | None) -> T:
    task = asyncio.create_task(work)

    def cancel_once() -> None:
        if not task.cancelling():  # a second signal must not cut the clean-up short
            task.cancel()
            if stop_seconds is not None:
                log.info("Stopping")
                reason = f"some part had not stopped after {stop_seconds:g} s"
                deadline = threading.Timer(stop_seconds, abort, [reason])
                deadline.daemon = True
                deadline.start()

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, cancel_once)
    return await task
