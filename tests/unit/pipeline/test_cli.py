import socket
from pathlib import Path

import pytest

from conf.errors import UserError
from pipeline.cli.config import DEFAULTS, GROUPS, describe, load_config
from pipeline.launch.port import reserve_port
from tests.support.models import save_tiny
from tests.support.servers import draftloop, free_port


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


def assert_refused(result, message):
    assert result.returncode == 1
    assert result.stderr.startswith("draftloop: ") and result.stderr.count("\n") == 1, result.stderr
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sevre"], "unknown command 'sevre'"),
        (["serve", "prot=1"], "unknown config key 'prot'; did you mean 'port'?"),
        (["serve", "port=eighty"], "port=eighty"),
        (["serve", "draft.max_rows=0"], "draft.max_rows=0"),
        (["bench", "clients=[1,0]"], "clients=0"),
        (["bench", "temperature=hot"], "temperature=hot"),
        (["serve", "weights=int4"], "weights=int4"),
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
def test_a_mistake_gets_one_line_and_writes_nothing(tmp_path, arguments, message):
    assert_refused(draftloop(*arguments, "home=home", cwd=tmp_path), message)
    assert not list(tmp_path.iterdir())


def test_an_unknown_hub_model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = draftloop("serve", "port=0", "model=nobody/nothing", f"home={tmp_path}")
    assert_refused(result, "model 'nobody/nothing' is not a folder, and cannot be fetched")


def test_a_busy_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = draftloop("serve", f"port={busy.getsockname()[1]}", f"home={tmp_path}")
    assert_refused(result, "Address already in use")
    with reserve_port("127.0.0.1", 0) as starting, pytest.raises(UserError, match="in use"):
        reserve_port(*starting.getsockname())


def test_a_model_without_a_tokenizer_and_a_redis_that_is_not_there(tmp_path, tiny_chat):
    common = ["serve", "port=0", f"home={tmp_path}/home"]
    assert_refused(draftloop(*common, f"model={save_tiny(tmp_path / 'bare')}"), "no tokenizer")
    url = f"redis.url=redis://:secret@127.0.0.1:{free_port()}"
    result = draftloop(*common, f"model={tiny_chat}", url)
    assert_refused(result, "cannot use redis.url")
    assert "secret" not in result.stderr


def test_a_report_never_overwrites_an_input_named_through_a_link(tmp_path):
    (tmp_path / "log").write_text('{"prompt": "a"}\n')
    (tmp_path / "link").symlink_to("log")
    result = draftloop("bench", "eval=link", "out=log", "home=home", cwd=tmp_path)
    assert_refused(result, "not an input")
