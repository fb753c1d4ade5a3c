"""Each `python -m tests.benchmarks.NAME` of release 0.1 reaches its benchmark, with its arguments.

tests/integration/bench runs the benchmarks themselves.
"""

import inspect
import runpy
import sys
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline.bench.drafters import easyspec, learning, sources
from pipeline.bench.engine import floor, history, precision, step
from pipeline.bench.system import capacity, overhead, ranks, replicas, soak, trainer

# A command, the module that it runs, and some of what that module's `run` must be given.
COMMANDS = [
    ("engine", step, {"model": None, "grid.clients": [1, 4, 16, 64], "config.exact": True}),
    (
        "engine M --clients 1 16 --context 160 --rows 2 --steps 3 --backend avx2 --int8 --inexact",
        step,
        {
            "model": "M",
            "grid": step.Grid(clients=[1, 16], contexts=[160], rows=[2], steps=3),
            "config.backend": "avx2",
            "config.exact": False,
            "int8": True,
        },
    ),
    ("floor a.jsonl", floor, {"file": "a.jsonl", "max_requests": 128}),
    ("history a.jsonl", history, {"file": "a.jsonl", "sizes": [30_000, 300_000, 3_000_000]}),
    ("precision", precision, {"windows": 16, "window_length": 512}),
    (
        "learning C a.jsonl,b.jsonl c.jsonl:0-100 out=SAVED c.jsonl:100-300",
        learning,
        {
            "cache": Path("C"),
            "eval_files": ["a.jsonl", "b.jsonl"],
            "stages": [("c.jsonl", 0, 100), ("c.jsonl", 100, 300)],
            "config.out": "SAVED",
        },
    ),
    (
        "sources SAVED a.jsonl b.jsonl draft.tune=false",
        sources,
        {
            "saved_file": Path("SAVED"),
            "eval_file": "a.jsonl",
            "warm_up_file": "b.jsonl",
            "config.draft.tune": False,
        },
    ),
    (
        "easyspec C a.jsonl,b.jsonl model=M method=osd draft.model=S tensor_parallel=2",
        easyspec,
        {
            "eval_files": ["a.jsonl", "b.jsonl"],
            "config.draft.model": "S",
            "config.tensor_parallel": 2,
        },
    ),
    ("capacity C a,b", capacity, {"cache": Path("C"), "files": ["a", "b"], "requests": 64}),
    ("ranks model=M", ranks, {"config.model": "M", "sizes": [1, 2, 4, 1]}),
    ("overhead a.jsonl", overhead, {"file": "a.jsonl", "count": 24, "config.draft.tune": False}),
    ("overhead a.jsonl 48", overhead, {"count": 48}),
    ("replicas a.jsonl", replicas, {"file": "a.jsonl", "rounds": 5, "round_size": 32}),
    ("replicas a.jsonl 1", replicas, {"rounds": 1}),
    (
        "soak 20 a.jsonl train.share=0.5",
        soak,
        {
            "file": "a.jsonl",
            "load": soak.Load(clients=32, seconds=1200, period_seconds=60),
            "settings": [*soak.DEFAULTS, "train.share=0.5"],
        },
    ),
    (
        "trainer a.jsonl train.share=0.5",
        trainer,
        {"file": "a.jsonl", "settings": ["engine.stream_ms=0", "train.share=0.5"]},
    ),
]


def run_alias(command, monkeypatch):
    name, *arguments = command.split()
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_module(f"tests.benchmarks.{name}", run_name="__main__")


@pytest.mark.parametrize(("command", "module", "expected"), COMMANDS, ids=[c[0] for c in COMMANDS])
def test_a_released_command_reaches_its_benchmark(command, module, expected, monkeypatch):
    signature = inspect.signature(module.run)
    calls = []

    def record(*args, **kwargs):
        calls.append(SimpleNamespace(**signature.bind(*args, **kwargs).arguments))

    monkeypatch.setattr(module, "run", record)
    run_alias(command, monkeypatch)
    (call,) = calls
    assert {path: attrgetter(path)(call) for path in expected} == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("floor", "required: REQUESTS.jsonl"),
        ("soak soon a.jsonl", "'soon' is not a positive number"),
        ("overhead a.jsonl 1", "not a whole number from 2 up"),
        ("learning C a.jsonl b.jsonl", "is not like learn.jsonl:0-100"),
        ("ranks modle=M", "did you mean 'model'"),
    ],
)
def test_a_wrong_argument_gets_the_usage(command, message, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_alias(command, monkeypatch)
    printed = capsys.readouterr().err
    assert printed.startswith("usage:")
    assert message in printed


def test_a_missing_file_gets_one_line(monkeypatch):
    with pytest.raises(SystemExit, match=r"error: .*nowhere.jsonl is not a file"):
        run_alias("history nowhere.jsonl", monkeypatch)
