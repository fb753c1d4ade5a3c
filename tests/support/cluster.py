"""A Ray cluster of two hosts, with Redis and MLflow. A host is a set of namespaces: its network is
one link to the other host, with no route out, and all its processes end with it."""

import ctypes
import os
import secrets
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from datastore.registry.model_registry import MLFLOW_ENVIRONMENT
from tests.support.servers import alive, environment, wait_for

HEAD, WORKER = "10.99.0.1", "10.99.0.2"
CLONE_NEWNET = 0x40000000
BIN = Path(sys.executable).parent
SILENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
# A lost node is noticed in seconds, and not in half a minute.
PROMPT = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "4",
}


@contextmanager
def private_network():
    """For this thread, and all that it starts."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            libc.setns(before.fileno(), CLONE_NEWNET)


class Mlflow:
    """Its app in one process, so that one signal reaches all of it."""

    def __init__(self, folder, port, host="127.0.0.1"):
        self.folder, self.url = folder, f"http://{host}:{port}"
        self._listen = ["--host", host, "--port", str(port)]
        self.start()

    def start(self):
        stores = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{self.folder}/mlflow.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": f"{self.folder}/artifacts",
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        }
        self.process = psutil.Popen(
            [sys.executable, "-m", "uvicorn", "mlflow.server.fastapi_app:app", *self._listen],
            env=environment(**MLFLOW_ENVIRONMENT, **stores),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def answers(self):
        routes = ("experiments/search", "registered-models/search")
        with suppress(httpx.TransportError), httpx.Client(timeout=60, trust_env=False) as client:
            return all(
                client.get(f"{self.url}/api/2.0/mlflow/{route}?max_results=1").is_success
                for route in routes
            )


class Host:
    def __init__(self, *namespaces):
        own = ["--pid", "--mount-proc", "--fork", "--kill-child", *namespaces]
        reaper = "import os, signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\nos.read(0, 1)"
        self._shell = psutil.Popen(
            ["unshare", *own, sys.executable, "-c", reaper],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._first = wait_for(self._shell.children, 10, "a host")[0]
        wait_for(lambda: self._first.cmdline()[0] == sys.executable, 10, "its mounts")
        self.pid = self._first.pid

    def run(self, script, **env):
        enter = ["nsenter", "--target", str(self.pid), "--pid", "--mount", "--net"]
        done = subprocess.run(
            [*enter, "sh", "-ec", script], env=environment(**env), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def processes(self, name=""):
        found = []
        for process in alive(self._first.children(recursive=True)):
            with suppress(psutil.Error):
                found += [process] * (name in " ".join(process.cmdline()))
        return found

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self._first.kill()
        self._shell.wait()


class Cluster:
    """Needs `private_network`, which is the head's. The worker sees nothing under `hidden`."""

    def __init__(self, folder, hidden):
        self.folder, self._hidden, self._token = folder, hidden, secrets.token_hex(16)
        self._disk = tempfile.TemporaryDirectory(dir="/tmp")  # short enough for Ray's sockets
        self.head, self.worker, self._services = Host(), None, []
        self.http = httpx.Client(
            base_url=f"http://{HEAD}:8265/api", trust_env=False, timeout=60,
            headers={"authorization": f"Bearer {self._token}"},
        )  # fmt: skip
        self.redis_url = f"rediss://:hunter2@{HEAD}:6380?ssl_ca_certs=ca.pem"

    def start(self, head_cpus, worker_cpus):
        self.head.run(
            f"ip link add head type bridge; ip addr add {HEAD}/24 dev head; ip link set head up"
        )
        self.mlflow = Mlflow(self.folder, 5000, HEAD)
        self._services += [self.mlflow.process, self._redis()]
        self._ray(self.head, HEAD, head_cpus, f"--head --dashboard-host {HEAD}")
        self.add_worker(worker_cpus)
        wait_for(self.mlflow.answers, 120, "MLflow")

    def add_worker(self, cpus):
        self.worker = Host("--net")
        link = f"to{self.worker.pid}"
        subprocess.run(
            f"ip link add name {link} type veth peer name eth0 netns {self.worker.pid} &&"
            f" ip link set {link} master head up", shell=True, check=True,
        )  # fmt: skip
        self.worker.run(
            f"ip link set lo up; ip link set eth0 address 02:00:00:00:00:02 up;"
            f" ip addr add {WORKER}/24 dev eth0;"
            f" mount -t tmpfs none {shlex.quote(str(self._hidden))}"
        )
        self._ray(self.worker, WORKER, cpus, f"--address {HEAD}:6379")

    def submit(self, name, *arguments):
        """From `folder / "job"`, as a user would."""
        ray = [BIN / "ray", "job", "submit", "--address", f"http://{HEAD}:8265", "--no-wait"]
        job = ["--submission-id", name, "--working-dir", self.folder / "job", "--", "draftloop"]
        done = subprocess.run(
            [*ray, *job, *arguments],
            env=environment(**self._settings()),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr

    def state(self, job):
        return self.http.get(f"/jobs/{job}").json()["status"]

    def log(self, job):
        return self.http.get(f"/jobs/{job}/logs").json()["logs"]

    def stop(self):
        for host in filter(None, (self.worker, self.head)):
            host.kill()
        for process in self._services:
            process.kill()
        self._disk.cleanup()

    def _settings(self):
        path = f"{BIN}:{os.environ['PATH']}"
        return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self._token, "PATH": path, **SILENT}

    def _ray(self, host, address, cpus, role):
        """On a disk of its own. The file in HOME keeps Ray from asking which cloud this is."""
        host.run(
            "mount -t tmpfs none $HOME; cd; echo {} > ray_bootstrap_config.yaml;"
            f" ray start {role} --node-ip-address {address} --num-cpus {cpus} --disable-usage-stats"
            " --object-store-memory 200000000 > log 2>&1 || { cat log; false; }",
            **self._settings(),
            **PROMPT,
            HOME=self._disk.name,
            RAY_TMPDIR=self._disk.name,
        )

    def _redis(self):
        (job := self.folder / "job").mkdir()
        certificate, key = job / "ca.pem", self.folder / "key.pem"
        subprocess.run(
            [*shlex.split("openssl req -x509 -newkey ed25519 -nodes -days 2 -subj /CN=redis"),
             "-addext", f"subjectAltName=IP:{HEAD}", "-keyout", key, "-out", certificate],
            check=True, capture_output=True,
        )  # fmt: skip
        options = {"port": 0, "tls-port": 6380, "tls-cert-file": certificate, "tls-key-file": key}
        options |= {"tls-auth-clients": "no", "requirepass": "hunter2", "bind": HEAD, "save": ""}
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        return psutil.Popen(["redis-server", *words], stdout=subprocess.DEVNULL)
