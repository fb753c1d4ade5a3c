"""The real command, in processes of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import httpx
import openai
import psutil

COMMAND = str(Path(sys.executable).with_name("draftloop"))
QUICK = ["train.min_traces=12", "train.epochs=8", "train.batch_tokens=96", "gate.hold_out=0.25"]
UNTUNED = "draft.tune=false"  # which sources a tuner uses depends on the speed of the machine


def environment(**extra):
    """As a user's: MLflow keeps quiet by itself when it sees CI or pytest."""
    hidden = ("CI", "PYTEST_", "MLFLOW_", "RAY_", "DS_", "GLOO_", "HF_HUB_DISABLE_TELEMETRY")
    return {k: v for k, v in os.environ.items() if not k.startswith(hidden)} | extra


def draftloop(*arguments, cwd=None, timeout=500):
    command = [COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, timeout=timeout, env=environment()
    )


def write(path, requests):
    path.write_text("".join(json.dumps(r.body | {"max_tokens": 24}) + "\n" for r in requests))
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.2)
    return result


@contextmanager
def steady_traffic(chat, bodies, texts, pause):
    """Every request sent during the block must get its text."""
    done = threading.Event()

    def client():
        for body, text in cycle(zip(bodies, texts, strict=True)):
            assert chat(body) == text
            if done.wait(pause):
                return

    with ThreadPoolExecutor() as pool:
        running = pool.submit(client)
        try:
            yield
        finally:
            done.set()
        running.result()


def alive(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


class Server:
    def __init__(
        self, model, home, *overrides, wrapper=(), prefix=(), command=COMMAND, cwd=None, env=None
    ):
        """A `wrapper` stays as the server's parent, and a `prefix` becomes the server."""
        self.model, self.home, port = str(model), home, free_port()
        self.url, self._log = f"http://127.0.0.1:{port}", home.with_suffix(".log")
        arguments = ["serve", f"model={model}", f"home={home}", f"port={port}", *overrides]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*wrapper, *prefix, command, *arguments],
                stdout=log,
                stderr=log,
                cwd=cwd or home.parent,
                env=environment(**env or {}),
                process_group=0,
            )
        self._wrapped = bool(wrapper)
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def __enter__(self):
        try:
            wait_for(self._healthy, 180, "/health")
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

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def actor(self, name):
        return next(child for child in alive(self.children()) if name in " ".join(child.cmdline()))

    def status(self):
        return self.http.get("/admin/status").json()

    def stop(self, ctrl_c=False):
        """Returns the exit code, having checked that nothing is left running."""
        family = self.children()
        if ctrl_c:
            os.killpg(self.process.pid, signal.SIGINT)  # as a terminal does
        else:
            (
                psutil.Process(self.process.pid).children()[0] if self._wrapped else self.process
            ).terminate()
        try:
            code = self.process.wait(60)
            wait_for(lambda: not alive(family), 3, "the server's processes to end")
            return code
        finally:
            self.process.kill()
            for process in alive(family):
                process.kill()

    def chat(self, body, **options):
        reply = self.http.post("/v1/chat/completions", json={"temperature": 0} | body | options)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["message"]["content"]

    def _healthy(self):
        assert self.process.poll() is None, self.log
        try:
            return self.http.get("/health").status_code == 200
        except httpx.TransportError:
            return False
