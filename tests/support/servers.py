"""Runs the real `draftloop` command in processes of its own, and talks to it over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle
from pathlib import Path

import httpx
import openai
import psutil

from pipeline.traffic.demo_workload import demo_workload

COMMAND = str(Path(sys.executable).with_name("draftloop"))
# A drafter is trained after a few dozen requests.
QUICK = ["train.min_traces=12", "train.epochs=8", "train.batch_tokens=96", "gate.hold_out=0.25"]
# The same for `tiny_bigram`, with a trainer that does not give way to requests.
QUICK_TINY = [
    *QUICK,
    "train.epochs=16",  # so that 28 replies of 16 tokens earn a whole round of steps
    "train.learning_rate=0.01",
    "train.vocabulary=512",
    "train.share=1",
]
UNTUNED = "draft.tune=false"  # which proposers the tuner uses depends on the speed of the machine
TIMEOUT = 240  # seconds; several times what a slow machine needs to start a server or to train


def environment(**extra):
    """Return the environment as a user's would be: MLflow keeps quiet when it sees CI or pytest."""
    hidden = ("CI", "PYTEST_", "MLFLOW_", "RAY_", "DS_", "GLOO_", "HF_HUB_DISABLE_TELEMETRY")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
    return kept | extra


def draftloop(*arguments, cwd=None, timeout=500):
    """Run the command to its end."""
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, timeout=timeout, env=environment()
    )


def chat_requests(count, max_tokens=16):
    """Return the bodies of the demo's first requests, which all differ."""
    requests, _ = demo_workload(count, 0)
    return [request.body | {"max_tokens": max_tokens} for request in requests]


def write_log(path, bodies):
    """Append the requests to a request log, and return its path."""
    with path.open("a") as log:
        log.write("".join(json.dumps(body) + "\n" for body in bodies))
    return path


def write(path, requests):
    path.write_text("".join(json.dumps(r.body | {"max_tokens": 24}) + "\n" for r in requests))
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds, what):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.2)
    return result


@contextmanager
def steady_traffic(chat, bodies, texts, pause, clients=1):
    """Send the requests round and round during the block. Each must be answered with its text."""
    done = threading.Event()

    def client():
        for body, text in cycle(zip(bodies, texts, strict=True)):
            assert chat(body) == text
            if done.wait(pause):
                return

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield
        finally:
            done.set()
        for future in running:
            future.result()


def alive(processes):
    """Return those of the processes that are neither gone nor zombies."""
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def descendants(pid, name=""):
    """Return the live processes below `pid` whose command line holds `name`."""
    found = []
    for process in alive(psutil.Process(pid).children(recursive=True)):
        with suppress(psutil.Error):
            if name in " ".join(process.cmdline()):
                found.append(process)
    return found


class Endpoint:
    """A client of a server's HTTP routes."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    def is_healthy(self):
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False

    def status(self):
        return self.http.get("/admin/status").json()

    def drafter_version(self):
        return self.status()["drafter"]["version"]

    def chat(self, body, **options):
        """Return the text of the reply, which is greedy unless the request says otherwise."""
        reply = self.http.post("/v1/chat/completions", json={"temperature": 0} | body | options)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["message"]["content"]

    def chat_at_once(self, bodies, **options):
        """Send the requests side by side, and return their texts in order."""
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda body: self.chat(body, **options), bodies))

    def wait_for_promotion(self):
        wait_for(self.drafter_version, TIMEOUT, "a promotion")

    def wait_for_idle_trainer(self, traces=0):
        """Wait until the trainer has read at least so many traces, and has no more work."""

        def has_read():
            trainer = self.status()["trainer"]
            return trainer.get("training_traces", 0) + trainer.get("held_out_traces", 0) >= traces

        wait_for(has_read, TIMEOUT, "the trainer to read the traces")
        wait_for(lambda: self.status()["trainer"]["state"] == "waiting", TIMEOUT, "an idle trainer")


class Server(Endpoint):
    """`draftloop serve`, on a free port. Entering it waits until it is healthy.

    `wrapper` and `prefix` go before the command. A wrapper stays as the server's parent, and a
    prefix replaces itself with the server.
    """

    def __init__(self, model, home, *overrides, wrapper=(), prefix=(), command=COMMAND, env=None):
        port = free_port()
        super().__init__(f"http://127.0.0.1:{port}")
        self.model = str(model)
        self.home = home
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self._log = home.with_suffix(".log")
        self._wrapped = bool(wrapper)
        arguments = ["serve", f"model={model}", f"home={home}", f"port={port}", *overrides]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, *prefix, command, *arguments],
                stdout=log,
                stderr=log,
                cwd=home.parent,
                env=environment(**env or {}),
                process_group=0,
            )

    def __enter__(self):
        try:
            wait_for(self.is_healthy, TIMEOUT, "/health")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        print(self.log)

    @property
    def log(self):
        return self._log.read_text()

    def is_healthy(self):
        assert self.process.poll() is None, self.log
        return super().is_healthy()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def actor(self, name):
        """Return the first of the server's processes whose command line holds `name`."""
        return descendants(self.process.pid, name)[0]

    def stop(self, ctrl_c=False):
        """Signal the server, check that it leaves no process behind, and return its exit code."""
        children = self.children()
        if ctrl_c:
            os.killpg(self.process.pid, signal.SIGINT)  # as a terminal does
        elif self._wrapped:
            psutil.Process(self.process.pid).children()[0].terminate()
        else:
            self.process.terminate()
        try:
            code = self.process.wait(90)
            wait_for(lambda: not alive(children), 3, "the server's processes to end")
            return code
        finally:
            self.process.kill()
            for process in alive(children):
                process.kill()
