"""Runs a command's event loop until Ctrl-C or SIGTERM."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_until_signalled(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. A signal cancels it, and KeyboardInterrupt is raised once it has cleaned up."""
    try:
        return asyncio.run(_cancel_on_signal(work))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    finally:
        for number in STOP_SIGNALS:  # all that is left is to stop our processes, which must finish
            signal.signal(number, signal.SIG_IGN)


async def _cancel_on_signal(work: Coroutine[Any, Any, T]) -> T:
    task = asyncio.create_task(work)

    def cancel_once() -> None:
        if not task.cancelling():  # a second signal must not cut the clean-up short
            task.cancel()

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, cancel_once)
    return await task
