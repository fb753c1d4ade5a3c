"""The config's overrides, and what the command says of a mistake."""

import logging
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from conf.errors import UserError
from pipeline.cli import main
from pipeline.cli.config import DEFAULTS, GROUPS, describe, load_config
from pipeline.launch.port import reserve_port
from tests.support.models import save_tiny
from tests.support.servers import draftloop, free_port


@pytest.fixture
def refusal(tmp_path, monkeypatch, capfd, caplog):
    """Run the command in this process, in `tmp_path`, and return the line that it exits with."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["draftloop", *arguments])
        capfd.readouterr()
        with pytest.raises(SystemExit) as exited:
            main()
        message = exited.value.code  # Python prints it, and exits with status 1
        assert message.startswith("draftloop: ")
        assert "\n" not in message
        assert (capfd.readouterr().err, caplog.text) == ("", "")
        return message

    monkeypatch.chdir(tmp_path)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    with mock.patch.dict(os.environ):
        yield run
    signal.signal(signal.SIGTERM, on_sigterm)
    logging.getLogger("pipeline").setLevel(logging.NOTSET)


@pytest.mark.parametrize(
    "text",
    ["~/x", "Données (mai).json", "a,b[c]{d}", "it's \\ #1!\\", "redis://:p=&;@h/0", "${x", "007"],
)
def test_values_are_taken_as_typed(text):
    assert load_config([f"home={text}"]).home == text


def test_types_lists_and_methods():
    config = load_config(
        ["port=9", "draft.tune=false", "peers=[http://a:1/v1, b]", "method=suffix"]
    )
    assert (config.port, config.draft.tune, config.peers) == (9, False, ("http://a:1/v1", "b"))
    assert (config.draft.sources, config.train.enabled) == (("request", "history"), False)
    assert load_config(["method=plain", "draft.sources=[head]"]).draft.sources == ("head",)
    assert "secret" not in describe(load_config(["redis.url=redis://:secret@host"]))


def test_the_manual_has_every_key_and_method():
    docs = Path(__file__).parents[3] / "docs"
    manual = "".join((docs / page).read_text() for page in ("configuration.md", "methods.md"))
    keys = [*DEFAULTS, *GROUPS["method"], *GROUPS["placement"]]
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sevre"], "unknown command 'sevre'"),
        (["serve", "prot=1"], "unknown config key 'prot'; did you mean 'port'?"),
        (["serve", "port=eighty"], "port=eighty"),
        (["serve", "draft.max_rows=0"], "draft.max_rows=0"),
        (["bench", "clients=[1,0]"], "clients=0"),
        (["bench", "temperature=hot"], "temperature=hot"),
        (["serve", "weights=int2"], "weights=int2"),
        (["serve", "method=magic"], "unknown method 'magic'"),
        (["serve", "port=0", "model=./nowhere"], "'./nowhere' is not a folder"),
        (["drafters"], "drafters needs one of list, rollback"),
        (["drafters", "list"], "is not a draftloop home"),
        (["drafters", "unpin", "version=2"], "takes no version"),
        (["serve", "method=osd"], "draft.model=NAME is needed"),
        (["serve", "draft.model=x"], "add method=osd or method=omnidraft"),
        (["learn", "follow=true", "limit=3"], "takes no limit"),
        (["serve", "--host", "0.0.0.0", "--port", "0"], "or else api.open=true"),
        (["serve", "api.keys_file=keys.yaml"], "cannot read"),
        (["learn"], "traffic=FILE is needed"),
        (["bench", "eval=nowhere.jsonl"], "nowhere.jsonl is not a file"),
        (["demo", "out=no/such/folder.json"], "not a folder that can be written"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(refusal, tmp_path, arguments, message):
    assert message in refusal(*arguments, "home=home")
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_an_unknown_hub_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # read on import, so it needs a new process
    result = draftloop("serve", "port=0", "model=nobody/nothing", f"home={tmp_path}")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    message = "draftloop: model 'nobody/nothing' is not a folder, and cannot be fetched"
    assert result.stderr.startswith(message)


def run_without_torch(*arguments):
    """Run the command in a new process, where importing torch fails."""
    script = "import sys; sys.modules['torch'] = None; from pipeline.cli import main; main()"
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stderr


def test_a_busy_port_is_refused_before_the_slow_imports(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        result = run_without_torch("serve", f"port={port}", f"home={tmp_path}")
    message = f"draftloop: cannot listen on 127.0.0.1 port {port}: Address already in use\n"
    assert result == (1, message)


def test_a_mistyped_folder_is_refused_before_the_slow_imports(tmp_path):
    result = run_without_torch("serve", "./nowhere", "port=0", f"home={tmp_path}")
    assert result == (1, "draftloop: model './nowhere' is not a folder or a GGUF file\n")


def test_a_port_is_busy_while_its_server_starts():
    with reserve_port("127.0.0.1", 0) as starting, pytest.raises(UserError, match="in use"):
        reserve_port(*starting.getsockname())


def test_a_gguf_file_that_is_cut_short(refusal, tiny_gguf, tmp_path):
    (tmp_path / "m-Q4_0.gguf").write_bytes(tiny_gguf.path.read_bytes()[:-1000])
    for model in ("./m-Q4_0.gguf", "m-Q4_0.gguf", f"{tmp_path}:Q4_0"):
        assert "m-Q4_0.gguf is cut short" in refusal("serve", model, "port=0", "home=home")
    assert not (tmp_path / "home").exists()


def test_a_model_without_a_tokenizer(refusal, tmp_path):
    model = save_tiny(tmp_path / "bare")
    assert "no tokenizer" in refusal("serve", "port=0", "home=home", f"model={model}")


def test_a_redis_that_is_not_there(refusal, tiny_chat):
    url = f"redis://:secret@127.0.0.1:{free_port()}"
    message = refusal("serve", "port=0", "home=home", f"model={tiny_chat}", f"redis.url={url}")
    assert "cannot use redis.url" in message
    assert "secret" not in message


def test_a_report_never_overwrites_an_input_named_through_a_link(refusal, tmp_path):
    (tmp_path / "log").write_text('{"prompt": "a"}\n')
    (tmp_path / "link").symlink_to("log")
    assert "not an input" in refusal("bench", "eval=link", "out=log", "home=home")
