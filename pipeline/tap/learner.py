"""The process of a tap that learns: a whole server, on a Unix socket. proxy.py starts it."""

import asyncio
import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from actors.cluster.ray_cluster import NICENESS_VARIABLE
from conf import logs
from conf.errors import UserError
from conf.schema import Config
from pipeline.launch.cluster import open_cluster, plan_placement
from pipeline.launch.signals import run_until_signalled
from pipeline.paths import export_folder

log = logging.getLogger("pipeline.tap.learner")

NICENESS = 19  # the upstream may be on this machine, and goes first
STOP_SECONDS = 55


def main() -> None:
    config, socket_path = pickle.load(sys.stdin.buffer)
    to_tap = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.basicConfig()
    logs.configure_command(config.log, is_server=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    threading.Thread(target=_stop_with_tap, daemon=True).start()

    def on_opened() -> None:
        print(file=to_tap)
        to_tap.close()

    try:
        with contextlib.suppress(KeyboardInterrupt):
            _learn(config, socket_path, on_opened)
    except UserError as error:
        if to_tap.closed:
            log.error("%s", error)
        else:
            print(" ".join(str(error).splitlines()), file=to_tap)
        sys.exit(1)


def _stop_with_tap() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _learn(config: Config, socket_path: str, on_opened: Callable[[], None]) -> None:
    resources = plan_placement(config)

    # These take seconds to import, which the check above need not wait for.
    from pipeline.launch.model import open_model
    from pipeline.launch.server import start_server
    from pipeline.launch.storage import home_path, open_storage
    from pipeline.learning.exporter import exportable, exporting

    out = export_folder(config)
    config = exportable(config) if out else config
    model = open_model(config, only_learns=True)
    home = home_path(config, model)
    with open_storage(config, model, home, resuming=True) as storage:
        on_opened()
        Path(socket_path).unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(socket_path)

        async def learn() -> None:
            async with (
                start_server(config, model, storage, resources, listener) as server,
                exporting(config, model, storage, server.runtime, out),
            ):
                log.info("Learning, with home %s", home)
                await asyncio.shield(server.runtime.running)

        os.environ[NICENESS_VARIABLE] = str(NICENESS)
        with open_cluster(config):
            # Not earlier, or Ray's daemons would time out beside a busy upstream.
            os.nice(NICENESS)
            run_until_signalled(learn(), STOP_SECONDS)


if __name__ == "__main__":
    main()
