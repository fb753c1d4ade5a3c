"""The command line as vLLM's users type it, and the keys file."""

import shlex
import shutil
import subprocess
import sys

import pytest

from conf.errors import UserError
from conf.keys import Keyring, Tenant
from conf.schema import ApiConfig
from pipeline.bench.workload import to_engine_request
from pipeline.cli.config import DEFAULTS, describe, load_config
from pipeline.cli.flags import overrides
from pipeline.launch.model import open_model


def config(line):
    return load_config(overrides(shlex.split(line), DEFAULTS))


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        (
            "org/m --port 9 --host=::1 -tp 2 --dtype auto",
            "model=org/m port=9 host=::1 tensor_parallel=2",
        ),
        ("--served-model-name a b home=h --api_key 'x=,[y'", "api.names=a,b home=h api.key=x=,[y"),
        ("--max-model-len 4K --max-num-seqs 3", "engine.context=4096 engine.max_requests=3"),
        ("a.gguf --tokenizer b -q int4", "model=a.gguf tokenizer=b weights=int4"),
        ("--no-enable-prefix-caching -q int8", "engine.prefix_cache=false weights=int8"),
        (
            "--api.open --draft.max-rows 4 --draft.tune false",
            "api.open=1 draft.max_rows=4 draft.tune=0",
        ),
        (
            """--allowed-origins '["https://a.test", "*"]' --kv-cache-dtype auto --swap-space 0""",
            "api.allowed_origins=https://a.test,*",
        ),
        (
            "--reasoning-parser qwen3 --tool-call-parser qwen3_coder --download-dir d",
            "api.reasoning_parser=qwen3 api.tool_format=qwen3_coder download_dir=d",
        ),
        ("--port 1 port=2 --max-model-len -1", "port=2"),
        (
            """-sc '{"model": "small", "num_speculative_tokens": 3, "revision": null}'""",
            "method=osd draft.model=small draft.max_rows=4",
        ),
        ("--speculative-config.method ngram", "method=suffix draft.sources=request"),
        ("--speculative_config.model org/EAGLE3-x", "method=eagle3 train.start=org/EAGLE3-x"),
    ],
)
def test_flags_are_keys(flags, keys, caplog):
    assert config(flags) == load_config(keys.split())
    assert not caplog.text


def test_a_flag_without_effect_is_named(caplog):
    assert config("--dtype half --enforce-eager -sc.prompt_lookup_max 4 -q awq") == config("")
    names = ("--dtype", "--enforce-eager", "prompt_lookup_max", "--quantization awq")
    assert all(name in caplog.text for name in names)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_a_file(tmp_path, encoding):
    text = "model: é\nport: 1\nmax-num-seqs: 2\napi-key: 007\ntrain:\n  share: 0.5\n"
    text += "served-model-name: [a, b]\nspeculative-config:\n  method: suffix\n"
    (tmp_path / "f").write_text(text, encoding, newline="\r\n")
    keys = "model=é port=3 engine.max_requests=4 api.key=007 train.share=0.5"
    keys += " api.names=a,b method=suffix"
    assert config(f"--port 3 --config {tmp_path}/f engine.max_requests=4") == config(keys)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--apikey s3cret", "did you mean --api-key"),
        ("--api-key one s3cret", "argument 3"),
        ("--api-key", "api.key has no value"),
        ("--prompt-adapters s3cret", "--prompt-adapters is not supported"),
        ("--quantization bitsandbytes", "weights=bitsandbytes"),
        ("-sc '[]'", "JSON object"),
        ("-sc.method medusa", "method medusa"),
        ("--config nowhere.yaml", "cannot read"),
        ("port=redis://:s3cret@host", "port="),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_quoted(line, message):
    with pytest.raises(UserError, match=message) as refusal:
        config(line)
    assert "s3cret" not in str(refusal.value)


def test_a_printed_config_holds_no_secret():
    loaded = config("--api-key s3cret api.admin_key=s3cret2 mlflow.uri=http://me:s3cret@host")
    assert "s3cret" not in describe(loaded) + repr(loaded.api)


def test_help_imports_no_library():
    script = "import sys, pipeline.cli; sys.exit(bool({'torch', 'hydra', 'yaml'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_key_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    keys = Keyring(ApiConfig())
    assert (keys.required, keys.owner("k"), keys.owner("")) == (True, Tenant(), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "name: value"),
        ("s3cret: sales", "must have `tenants`"),
        ("tenants: {s3cret: sales}", "tenant number 1"),
        ("tenants: {a: {keys: s3cret, learning: maybe}}", "learning must be"),
        ("tenants: {a: {keys: s3cret}, a: {keys: x}}", "given twice"),
        ("tenants: {a: {keys: s3cret}}\nadmin: s3cret", "one key is given to two"),
        ("tenants: {a: {keys: s3cret, max_open: 0}}", "max_open must be a whole number"),
        ("tenants: {a: {keys: s3cret x}}", "no spaces"),
        ("tenants: {'a,b': {keys: s3cret}}", "a name is"),
        ("tenants:\n  a: [s3cret\n", "not YAML"),
        ("tenants:\n\ta: s3cret\n", "line 2: YAML does not allow a tab"),
    ],
)
def test_a_bad_keys_file(tmp_path, text, message):
    (tmp_path / "keys").write_text(text)
    with pytest.raises(UserError, match=message) as refusal:
        Keyring(ApiConfig(keys_file=str(tmp_path / "keys")))
    assert "s3cret" not in str(refusal.value)


def test_sampling_defaults_come_from_the_model_only_on_request(tiny_bigram, tmp_path):
    folder = shutil.copytree(tiny_bigram, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')

    def sampling(*flags, **fields):
        served = open_model(config(shlex.join([str(folder), *flags]))).served
        found = to_engine_request({"prompt": "Hi", **fields}, served).sampling
        return found.temperature, found.top_k

    auto, override = ["--generation-config", "auto"], "--override-generation-config"
    assert sampling() == (1, 0)
    assert sampling(*auto) == (0.6, 20)
    assert sampling(*auto, override, '{"top_k": 5}', temperature=0) == (0, 5)
    with pytest.raises(UserError, match="a default for sampling is not valid: temperature"):
        sampling(override, '{"temperature": -1}')
