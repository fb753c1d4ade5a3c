"""The benchmarks of several processes, at the smallest size that proves them."""

import ast
import re
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from conf.errors import UserError
from datastore.traces.redis_server import find_server
from pipeline.bench.system import (
    file_faults,
    large_bodies,
    peers,
    process_faults,
    replicas,
    side_by_side,
    trainer,
)
from pipeline.bench.system.server_process import ServerProcess
from pipeline.cli.config import load_config
from pipeline.launch.model import open_model
from tests.support.in_process import InProcessServer
from tests.support.servers import QUICK_TINY, chat_requests, free_port, wait_for, write_log

RATIO = r"[\d.]+ \([\d.]+-[\d.]+\)"


def in_own_process(name, *arguments):
    """Run a benchmark that joins Ray itself, which a process can set up only once."""
    command = [sys.executable, "-m", f"pipeline.bench.{name}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_server_that_cannot_start_is_reported_with_its_log():
    with ServerProcess(["no.such=key"]) as server, pytest.raises(UserError, match=r"no\.such"):
        server.wait_until_ready()
    assert not server.home.parent.exists()


def test_the_trainers_cost_is_the_slowdown_from_its_quiet_passes():
    quiet, busy = [trainer.Times(0.01, 0)] * 12, [trainer.Times(0.03, 0.02)] * 4
    assert trainer.describe_cost(quiet + busy).splitlines() == [
        "While it had work, the trainer used 0.33 of a core,",
        "and cost 33.3% of the decoding speed.",
    ]
    assert "unknown" in trainer.describe_cost(busy * 2)
    assert "Too few passes" in trainer.describe_cost(busy)


def test_servers_are_timed_side_by_side(tiny_bigram, tmp_path, capsys):
    config = load_config([f"model={tiny_bigram}"])
    with InProcessServer(open_model(config), config) as server:
        log = write_log(tmp_path / "log", chat_requests(3))
        side_by_side.main([str(log), f"one,{server.url}", f"two,{server.url}/v1"])
    assert re.search(f"two: .* {RATIO} times the first; .* same text 3", capsys.readouterr().out)


class ThreadServer(InProcessServer):
    """Stands in for a `ServerProcess`, which takes many seconds to start."""

    process = psutil.Process()

    def __init__(self, settings):
        self.config = load_config(settings)
        super().__init__(open_model(self.config), self.config)

    def wait_until_ready(self):
        assert self.http.get("/health").status_code == 200

    def wait_until(self, condition, what):
        wait_for(condition, 60, what)

    def processes(self):
        return []

    def __exit__(self, *exception):
        self.totals = self.status()["engine"]
        super().__exit__(*exception)


def test_peers_prefills_new_prompts_and_decodes_after_cached_ones(bench, model, monkeypatch):
    settings = [f"model={model}"]
    ours = ThreadServer(settings)
    monkeypatch.setattr(peers, "ServerProcess", lambda settings: ours)
    sizes = ["--prompt", 40, "--contexts", 64, "--reply", 5, "--rounds", 2, "--probe-mb", 1]
    with ThreadServer(settings) as peer:
        lines = bench(peers, *sizes, *settings, f"peers=[{peer.url}]")
        with ExitStack() as stack, pytest.raises(UserError, match="answered 400"):
            peers.Endpoint.of_peer(peer.url, stack).time_reply([1], 9999)
    assert [lines[0], lines[4]] == ["Prefill of 40 tokens", "Decoding after 64 tokens"]
    for line in lines[3], lines[7]:
        assert re.fullmatch(rf"  {peer.url} +[\d.]+ tokens/s; ours is {RATIO} times that", line)
    assert "of torch's fastest read" in lines[8]
    assert peer.totals["generated_tokens"] == 3 + 1 + 2 * 5
    assert peer.totals["reused_tokens"] == 2 * 64
    for total in "generated_tokens", "reused_tokens":
        assert ours.totals[total] == 2 * peer.totals[total], "it is also the control"


def test_peers_names_a_peer_that_is_not_there():
    with pytest.raises(UserError, match="lists no model"):
        peers.main([f"peers=[http://127.0.0.1:{free_port()}]"])


def test_replicas_gives_both_sides_the_same_rounds(bench, model, logs, monkeypatch):
    servers = []

    def start(settings, env):
        servers.append(ThreadServer(settings))
        return servers[-1]

    monkeypatch.setattr(replicas, "ServerProcess", start)
    monkeypatch.setattr(replicas, "WAKE_SECONDS", 0)
    *rounds, endpoint, ratio = bench(
        replicas, logs / "learn.jsonl", 2, "--round-size", 8, f"model={model}"
    )
    assert [server.config.placement.replicas for server in servers] == [2, None, None]
    replicated, one, other = (server.totals["generated_tokens"] for server in servers)
    assert replicated == one + other
    assert min(one, other) > 0
    assert [len(ast.literal_eval(line)) for line in rounds] == [2, 2]
    assert re.fullmatch(r"The endpoint streamed \d+ tokens for each second on a core", endpoint)
    assert re.fullmatch(rf"{RATIO} of the two servers' throughput", ratio)


@pytest.mark.long
@pytest.mark.skipif(not find_server(), reason="needs Redis or Valkey")
def test_capacity_measures_each_part(model, logs, quick_training, tmp_path):
    options = ["--requests", 24, "--seconds", 0.1, f"model={model}", *quick_training]
    printed = in_own_process("system.capacity", tmp_path, logs / "learn.jsonl", *options)
    parts = re.findall(r"(?m)^(\w+): [1-9]\d* tokens a second", printed)
    assert parts == ["index", "Redis", "features", "trainer"]
    assert "tokens a second of 512 bytes" in printed  # four hidden states of 64, in bfloat16
    assert 2 < float(re.search(r"bytes a token: (\S+) of payload", printed)[1]) < 20
    assert re.search(r"in [1-9]\d* steps", printed)


@pytest.mark.long
def test_front_ends_stream_every_chunk_of_a_stub_replica(model):
    options = ["--streams=8", "--tokens=32", "--rounds=2", "--seconds=0.1", f"model={model}"]
    printed = in_own_process("cluster.front_ends", *options)
    assert len(re.findall(r"[1-9]\d* chunks a CPU second", printed)) == 2


@pytest.mark.long
def test_ranks_reports_each_ranks_memory(model):
    printed = in_own_process("system.ranks", "--ranks", 2, f"model={model}")
    assert re.search(r"(?m)^-?\d+, -?\d+ MB; \d+ ms$", printed)


@pytest.mark.long
def test_process_faults_a_frozen_agent_is_not_left_over_when_the_raylet_dies(bench, model):
    faults = "--faults=freeze:runtime_env_agent,kill:raylet"
    frozen, killed, requests = bench(process_faults, faults, "--seed=1", f"model={model}")
    assert frozen.startswith("freeze:runtime_env_agent: /health stayed 200; well")
    assert re.match(r"kill:raylet: /health failed after [\d.]+ s; exit code 1", killed)
    assert "'same'" in requests


@pytest.mark.long
def test_file_faults_a_home_with_every_file_damaged_serves_and_learns(bench, tiny_bigram):
    *files, result = bench(file_faults, "--rounds=1", f"model={tiny_bigram}", *QUICK_TINY)
    assert {line.split()[0] for line in files} == set(file_faults.DAMAGES)
    assert re.search(r"the same text, and learning resumed; set aside: \['", result)


def test_large_bodies_are_refused_by_the_limit_that_they_break(bench, model, monkeypatch):
    monkeypatch.setattr(large_bodies, "ServerProcess", ThreadServer)
    monkeypatch.setattr(large_bodies, "QUIET_SECONDS", 0.1)
    only = "--only=tiny_messages,optional_properties"
    messages, schema = bench(large_bodies, only, f"model={model}")
    assert re.search(r"got 413 .* over 32768 objects and arrays", messages)
    assert re.search(r"got 400 .* over 512 optional properties", schema)
