"""Runs a tap: a proxy in this process, and its learner in another, which may end at any time."""

import asyncio
import contextlib
import logging
import pickle
import socket
import sys
import tempfile
from asyncio.subprocess import PIPE, Process

import psutil

from actors.cluster.processes import kill_all, with_descendants
from conf.errors import UserError
from conf.keys import Keyring, upstream_key
from conf.schema import Config
from pipeline.launch.port import url_of
from pipeline.launch.signals import run_until_signalled
from pipeline.paths import export_folder
from serving.api.auth import AccessControl
from serving.api.http.runner import run_app
from serving.api.tap.app import Tap
from serving.api.tap.learner import LearnerClient
from serving.api.tap.upstream import Upstream, upstream_url

log = logging.getLogger(__name__)

LEARNER_MODULE = "pipeline.tap.learner"
STOP_SECONDS = 60  # for the learner to save, and to finish an export
RESTART_SECONDS = 5  # which doubles with each failure in a row
MAX_RESTART_SECONDS = 300


def run_tap(config: Config, listener: socket.socket, keys: Keyring) -> None:
    url = upstream_url(str(config.upstream))
    export_folder(config)
    own_host, own_port = listener.getsockname()[:2]
    if url.port == own_port and url.host in (own_host, "localhost", "127.0.0.1"):
        raise UserError("upstream is the tap's own address; give one of them another port")

    async def serve(socket_path: str) -> None:
        learner = LearnerProcess(config, socket_path)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(learner.stop)
            await learner.start()  # so that a mistake in the config ends the command
            upstream = Upstream(url, upstream_key(config.api), strip_keys=keys.required)
            await stack.enter_async_context(upstream.session)
            client = LearnerClient(socket_path)
            for work in (client.run(), learner.keep_running()):
                stack.callback(asyncio.create_task(work).cancel)
            access = AccessControl(config.api, keys)
            tap = Tap(upstream, client, access, config.api.names or (config.model,))
            async with run_app(tap.app(), listener, config.api, own_headers=False):
                here = url_of(listener, tls=bool(config.api.ssl_certfile))
                log.info("Passing requests from %s/v1 to %s, and learning from them", here, url)
                await asyncio.Event().wait()

    # Not under TMPDIR, as a socket's path is limited to 107 bytes. Only this user can enter it.
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="draftloop-", dir="/tmp") as folder,
    ):
        seconds = config.api.drain_seconds + STOP_SECONDS + RESTART_SECONDS
        run_until_signalled(serve(f"{folder}/learner"), seconds)
    log.info("Stopped")


class LearnerProcess:
    """It reads its arguments from its input, and stops when that is closed.

    It writes one line: an empty one once it has opened the model and the home, or else the error.
    """

    def __init__(self, config: Config, socket_path: str) -> None:
        self._arguments = pickle.dumps((config, socket_path))
        self._process: Process | None = None

    async def start(self) -> None:
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", LEARNER_MODULE), stdin=PIPE, stdout=PIPE, process_group=0
        )
        assert process.stdin is not None and process.stdout is not None
        process.stdin.write(self._arguments)
        line = await process.stdout.readline()
        if line != b"\n":
            await self.stop()
            raise UserError(line.decode().strip() or "the learner ended as it started")

    async def keep_running(self) -> None:
        clock = asyncio.get_running_loop().time
        pause = RESTART_SECONDS
        while self._process:
            started_at = clock()
            code = await self._process.wait()
            if clock() - started_at > MAX_RESTART_SECONDS:
                pause = RESTART_SECONDS
            log.warning("The learner ended with %d, and starts again in %d s", code, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_RESTART_SECONDS)
            try:
                await self.start()
            except UserError as error:
                log.warning("The learner cannot start: %s", error)

    async def stop(self) -> None:
        process = self._process
        if process is None or process.returncode is not None:
            return
        assert process.stdin is not None
        process.stdin.close()
        try:
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        except TimeoutError:
            kill_all(with_descendants([psutil.Process(process.pid)]))
