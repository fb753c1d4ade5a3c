"""A Ray cluster of two or three hosts, with Redis and MLflow.

A host is a set of namespaces. Its network is one link to the head, with no route out, and all
its processes end with it.
"""

import ctypes
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from datastore.registry.model_registry import MLFLOW_ENVIRONMENT
from tests.support.servers import TIMEOUT, Endpoint, descendants, environment, wait_for

HEAD, WORKERS = "10.99.0.1", ("10.99.0.2", "10.99.0.3")
WORKER = WORKERS[0]
NEEDS_HOSTS = pytest.mark.skipif(
    not ((os.getuid() == 0 and shutil.which("ip")) or os.environ.get("CI")),
    reason="needs root and ip",
)
DASHBOARD = f"http://{HEAD}:8265"
PASSWORD = "hunter2"
CLONE_NEWNET = 0x40000000
BIN = Path(sys.executable).parent
NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""}
# A lost node is noticed in seconds, and not in half a minute.
FAST_HEALTH_CHECKS = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    "RAY_health_check_failure_threshold": "4",
}
# A host's first process. It reaps orphans, and ends when its input closes.
INIT = "import os, signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\nos.read(0, 1)"


@contextmanager
def private_network():
    """Move this thread, and all that it starts, to a network of loopback only."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as before:
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            libc.setns(before.fileno(), CLONE_NEWNET)


def run(command, **env):
    done = subprocess.run(command, env=environment(**env), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class MlflowServer:
    """A tracking server. Its app runs in one process, so that one signal reaches all of it."""

    def __init__(self, folder, port, host="127.0.0.1"):
        self.folder = folder
        self.url = f"http://{host}:{port}"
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

    def wait_until_ready(self):
        """Wait for the tracking store and the registry, which each open on their first request."""
        with httpx.Client(base_url=self.url, timeout=60, trust_env=False) as client:

            def answers():
                with suppress(httpx.TransportError):
                    return all(
                        client.get(f"/api/2.0/mlflow/{store}/search?max_results=1").is_success
                        for store in ("experiments", "registered-models")
                    )

            wait_for(answers, TIMEOUT, "MLflow")


class Host:
    """A tree of processes with mounts of its own, and any other of `unshare`'s namespaces."""

    def __init__(self, *namespaces):
        own = ["--pid", "--mount-proc", "--fork", "--kill-child", *namespaces]
        self._unshare = psutil.Popen(
            ["unshare", *own, sys.executable, "-c", INIT],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._init = wait_for(self._unshare.children, 10, "a host")[0]
        wait_for(lambda: self._init.cmdline()[0] == sys.executable, 10, "its mounts")
        self.pid = self._init.pid

    def run(self, script, **env):
        enter = ["nsenter", "--target", str(self.pid), "--pid", "--mount", "--net"]
        run([*enter, "sh", "-ec", script], **env)

    def path(self, path):
        """Return where one of the host's paths can be read from outside it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def processes(self, name):
        return descendants(self.pid, name)

    def kill(self):
        with suppress(psutil.NoSuchProcess):
            self._init.kill()
        self._unshare.wait()


class Cluster:
    """Needs `private_network`, which is the head's. The workers see nothing under `hidden`."""

    def __init__(self, folder, hidden):
        self.folder = folder
        self.working_dir = folder / "job"
        self.working_dir.mkdir()
        self._hidden = hidden
        self._disk = tempfile.TemporaryDirectory(dir="/tmp")  # short enough for Ray's sockets
        self._services = []
        self.head = Host()
        self.workers = {}  # by address
        token = secrets.token_hex(16)
        self._ray_env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "PATH": f"{BIN}:{os.environ['PATH']}",
            **NO_USAGE_STATS,
        }
        self.http = httpx.Client(
            base_url=f"{DASHBOARD}/api",
            headers={"authorization": f"Bearer {token}"},
            timeout=60,
            trust_env=False,
        )

    @property
    def worker(self):
        return self.workers[WORKER]

    def start(self, head_cpus, worker_cpus):
        self.head.run(
            f"ip link add head type bridge; ip addr add {HEAD}/24 dev head; ip link set head up"
        )
        mlflow = MlflowServer(self.folder, 5000, HEAD)
        self._services.append(mlflow.process)
        self._services.append(self._start_redis())
        (self.working_dir / "secrets.yaml").write_text(
            f"redis.url: rediss://:{PASSWORD}@{HEAD}:6380?ssl_ca_certs=ca.pem\n"
            f"mlflow.uri: {mlflow.url}\n"
        )
        self._start_ray(self.head, HEAD, head_cpus, f"--head --dashboard-host {HEAD}")
        for cpus, address in zip(worker_cpus, WORKERS, strict=False):
            self.add_worker(cpus, address)
        mlflow.wait_until_ready()

    def add_worker(self, cpus, address=WORKER):
        host = self.workers[address] = Host("--net")
        link = f"to{host.pid}"
        run(f"ip link add name {link} type veth peer name eth0 netns {host.pid}".split())
        run(f"ip link set {link} master head up".split())
        host.run(
            f"ip link set lo up; ip link set eth0 address 02:00:00:00:00:0{address[-1]} up;"
            f" ip addr add {address}/24 dev eth0;"
            f" mount -t tmpfs none {shlex.quote(str(self._hidden))}"
        )
        self._start_ray(host, address, cpus, f"--address {HEAD}:6379")

    def submit(self, job, *arguments):
        """Run `draftloop` as a Ray job, the way that docs/clusters.md shows."""
        submit = [BIN / "ray", "job", "submit", "--address", DASHBOARD, "--no-wait"]
        submit += ["--submission-id", job, "--working-dir", self.working_dir]
        command = ["draftloop", *arguments, "placement=cluster", "--config", "secrets.yaml"]
        run([*submit, "--", *command], **self._ray_env)

    def state(self, job):
        return self.http.get(f"/jobs/{job}").json()["status"]

    def log(self, job):
        return self.http.get(f"/jobs/{job}/logs").json()["logs"]

    def ray_logs(self):
        """Return the content of each log file that Ray keeps on any host."""
        return {
            file: file.read_bytes()
            for host in (self.head, *self.workers.values())
            for file in host.path(self._disk.name).glob("ray/session_[0-9]*/logs/**/*")
            if file.is_file() and not file.is_symlink()
        }

    def stop(self):
        for host in (*self.workers.values(), self.head):
            host.kill()
        for process in self._services:
            process.kill()
        self._disk.cleanup()

    def _start_ray(self, host, address, cpus, role):
        """Start Ray on a disk that only this host sees.

        The file in HOME keeps Ray from asking which cloud this is.
        """
        host.run(
            "mount -t tmpfs none $HOME; cd; echo {} > ray_bootstrap_config.yaml;"
            f" ray start {role} --node-ip-address {address} --num-cpus {cpus} --disable-usage-stats"
            " --object-store-memory 200000000 > log 2>&1 || { cat log; false; }",
            **self._ray_env,
            **FAST_HEALTH_CHECKS,
            HOME=self._disk.name,
            RAY_TMPDIR=self._disk.name,
        )

    def _start_redis(self):
        """Start a Redis that takes only TLS and a password."""
        certificate = self.working_dir / "ca.pem"
        key = self.folder / "key.pem"
        openssl = shlex.split("openssl req -x509 -newkey ed25519 -nodes -days 2 -subj /CN=redis")
        run([*openssl, "-addext", f"subjectAltName=IP:{HEAD}", "-keyout", key, "-out", certificate])
        options = {
            "bind": HEAD,
            "port": 0,
            "tls-port": 6380,
            "tls-cert-file": certificate,
            "tls-key-file": key,
            "tls-auth-clients": "no",
            "requirepass": PASSWORD,
            "save": "",
        }
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        return psutil.Popen(["redis-server", *words], stdout=subprocess.DEVNULL)


class ServeJob(Endpoint):
    """`draftloop serve`, running as the cluster's job "serve"."""

    def __init__(self, cluster):
        super().__init__("http://127.0.0.1:8000")
        self._cluster = cluster

    def is_healthy(self):
        assert self._cluster.state("serve") in ("PENDING", "RUNNING")
        return super().is_healthy()
