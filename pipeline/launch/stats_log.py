"""Logs the server's speed and acceptance at intervals."""

import asyncio
import contextlib
import logging
import time

from serving.api.engine_client import EngineClient, UnavailableError
from serving.core.status import EngineStatus

log = logging.getLogger(__name__)


async def log_stats(engine: EngineClient, seconds: float) -> None:
    """Log a line for each interval in which there was traffic. With 0 seconds, log none."""
    with contextlib.suppress(UnavailableError):
        before, since = await engine.engine_status(), time.monotonic()
        while seconds:
            await asyncio.sleep(seconds)
            after, now = await engine.engine_status(), time.monotonic()
            if line := describe_interval(before, after, now - since):
                log.info("%s", line)
            before, since = after, now


def describe_interval(before: EngineStatus, after: EngineStatus, seconds: float) -> str | None:
    """Return None if the engine was idle, or has started its counts afresh."""
    engine, new, old = after["engine"], after["speculation"], before["speculation"]
    generated = engine["generated_tokens"] - before["engine"]["generated_tokens"]
    prompted = engine["prompt_tokens"] - before["engine"]["prompt_tokens"]
    if generated <= 0 or prompted < 0:
        return None
    parts = [f"Generated {generated / seconds:.1f} tokens/s, and read {prompted / seconds:.1f}"]
    passes, drafted = new["passes"] - old["passes"], new["drafted"] - old["drafted"]
    if passes > 0 and drafted > 0 and new["seconds"] > old["seconds"]:
        speed_up = (new["plain_seconds"] - old["plain_seconds"]) / (new["seconds"] - old["seconds"])
        parts.append(
            f"about {speed_up:.2f}x plain decoding,"
            f" {(new['tokens'] - old['tokens']) / passes:.2f} tokens a pass,"
            f" {(new['accepted'] - old['accepted']) / drafted:.0%} of draft tokens accepted"
        )
    parts.append(f"{engine['running']} running, {engine['waiting']} waiting")
    return "; ".join(parts)
