"""Prefill and plain decoding against other servers, each of which holds the same model file.

    python -m pipeline.bench.system.peers model=FILE.gguf peers=[URL,URL] [--contexts 128 4000]

Every server gets the same tokens on /v1/completions, in a shuffled order in each round, and is
timed from the request to the whole reply. Nothing is streamed, so the client takes no processor
time from a server that sends a chunk for each token.

A prompt that times prefill is new to every server. One that times decoding has been sent before,
so a peer needs its prefix cache on, as llama-server has by default.
"""

import json
import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import httpx

from conf.errors import UserError, redact
from conf.schema import Config, server_root
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.engine.precision import language_reference
from pipeline.bench.engine.step import read_bandwidth, read_weight_bytes
from pipeline.bench.harness import Measurement, interleave
from pipeline.bench.model import BenchModel
from pipeline.bench.stats import format_range, speed_up, tokens_per_second
from pipeline.bench.system.server_process import ServerProcess, suspended

DEFAULTS = ("train.enabled=false",)
OURS = "draftloop"
CONTROL = "draftloop again"

Timings = dict[str, list[Measurement]]  # each server's rounds, by its name


@dataclass(frozen=True)
class Sizes:
    """In tokens, but for the rounds."""

    prompt: int  # that times prefill
    contexts: Sequence[int]  # after which decoding is timed
    reply: int
    rounds: int


@dataclass(frozen=True)
class Endpoint:
    name: str
    http: httpx.Client
    fields: dict[str, object]  # added to each request

    @classmethod
    def of_peer(cls, url: str, stack: ExitStack) -> "Endpoint":
        try:
            root = server_root(url)
            http = stack.enter_context(httpx.Client(base_url=root, timeout=600, trust_env=False))
            model = http.get("/v1/models", timeout=10).json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise UserError(redact(f"the peer {url} lists no model: {error!r}")) from None
        return cls(redact(url), http, {"model": model})

    @classmethod
    def of_ours(cls, name: str, server: ServerProcess) -> "Endpoint":
        """Each has a prefix cache of its own in the server, and decodes plainly."""
        fields = {"speculation": False, "learn": False, "cache_salt": uuid.uuid4().hex}
        return cls(name, server.http, fields)

    def time_reply(self, prompt: list[int], tokens: int) -> float:
        """Return the seconds that a greedy reply of exactly so many tokens takes."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        content = json.dumps(body | self.fields)
        # A connection that idles while others are timed may be closed just as it is reused.
        headers = {"content-type": "application/json", "connection": "close"}
        started_at = time.perf_counter()
        try:
            response = self.http.post("/v1/completions", content=content, headers=headers)
        except httpx.HTTPError as error:
            raise UserError(redact(f"{self.name} failed: {error!r}")) from None
        seconds = time.perf_counter() - started_at
        try:
            usage = response.json()["usage"]
            counted = (usage["prompt_tokens"], usage["completion_tokens"])
        except (ValueError, LookupError, TypeError):
            answer = f"{response.status_code}: {response.text[:200]}"
            raise UserError(redact(f"{self.name} answered {answer}")) from None
        if counted != (len(prompt), tokens):
            raise UserError(
                f"{self.name} counted {counted[0]} tokens in the prompt and {counted[1]} in the"
                f" reply, instead of {len(prompt)} and {tokens}"
            )
        return seconds


def run(config: Config, settings: Sequence[str], sizes: Sizes, *, probe_mb: int) -> None:
    with ExitStack() as stack:
        peers = [Endpoint.of_peer(url, stack) for url in dict.fromkeys(config.peers)]
        server = stack.enter_context(ServerProcess(settings))
        model = BenchModel(config)
        text = model.tokenizer.encode(language_reference(), False)
        if (sizes.rounds + 1) * sizes.prompt + max(sizes.contexts) >= len(text):
            raise UserError(f"the prompts need more than the {len(text)} tokens of their text")
        server.wait_until_ready()
        context_limit = server.status()["engine"]["context"]
        if max(sizes.prompt, *sizes.contexts) + 1 + sizes.reply > context_limit:
            raise UserError(f"a prompt and its reply must fit a context of {context_limit} tokens")
        endpoints = [Endpoint.of_ours(OURS, server), Endpoint.of_ours(CONTROL, server), *peers]
        weight_bytes = read_weight_bytes(model.checkpoint, config.weights)
        kv_bytes_per_token = model.checkpoint.spec.kv_size() * model.backend.dtype.itemsize

        print(f"Prefill of {sizes.prompt} tokens")
        print_ratios(time_prefill(endpoints, server, text, sizes))
        for context in sizes.contexts:
            # The one token more is the first that a reply's passes must compute.
            timings = time_decoding(endpoints, server, text[-context - 1 :], sizes)
            with suspended([server]):
                peak_rate = read_bandwidth(model.backend, probe_mb)
            read = weight_bytes + (context + sizes.reply // 2) * kv_bytes_per_token
            rate = read * tokens_per_second(timings[OURS])
            print(f"Decoding after {context} tokens")
            print_ratios(timings)
            print(
                f"  {OURS} reads {rate / 1e9:.1f} GB/s, {rate / peak_rate:.0%} of torch's"
                f" fastest read ({peak_rate / 1e9:.1f} GB/s)"
            )


def time_prefill(
    endpoints: Sequence[Endpoint], server: ServerProcess, text: list[int], sizes: Sizes
) -> Timings:
    """Time one token after each of several parts of the text. The first part only warms up."""
    starts = range(0, (sizes.rounds + 1) * sizes.prompt, sizes.prompt)
    warm_up, *prompts = [text[start : start + sizes.prompt] for start in starts]
    for endpoint in endpoints:
        endpoint.time_reply(warm_up, 1)
    return _time_rounds(endpoints, server, prompts, reply=1, counted=sizes.prompt)


def time_decoding(
    endpoints: Sequence[Endpoint], server: ServerProcess, prompt: list[int], sizes: Sizes
) -> Timings:
    """Put the prompt in every server's prefix cache, and then time replies to it."""
    for endpoint in endpoints:
        endpoint.time_reply(prompt, 1)
    prompts = [prompt] * sizes.rounds
    return _time_rounds(endpoints, server, prompts, reply=sizes.reply, counted=sizes.reply)


def _time_rounds(
    endpoints: Sequence[Endpoint],
    server: ServerProcess,
    prompts: Sequence[list[int]],
    *,
    reply: int,
    counted: int,
) -> Timings:
    """Time a round for each prompt. Our server's background work is kept out of a peer's turn."""
    timings: Timings = {endpoint.name: [] for endpoint in endpoints}
    for prompt, order in interleave(endpoints, prompts):
        for endpoint in order:
            with suspended([] if endpoint.name in (OURS, CONTROL) else [server]):
                seconds = endpoint.time_reply(prompt, reply)
            timings[endpoint.name].append(Measurement(counted, seconds))
    return timings


def print_ratios(timings: Timings) -> None:
    width = max(map(len, timings))
    for name, rounds in timings.items():
        line = f"  {name:{width}} {tokens_per_second(rounds):8.1f} tokens/s"
        if name != OURS:
            line += f"; ours is {format_range(speed_up(timings[OURS], rounds))} times that"
        print(line, flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    positive = at_least(1)
    parser = BenchmarkParser(__doc__)
    parser.add_argument("--prompt", type=positive, default=512, help="tokens that time prefill")
    parser.add_argument("--contexts", type=positive, nargs="+", default=[128, 4000])
    parser.add_argument("--reply", type=positive, default=64, help="tokens that time decoding")
    parser.add_argument("--rounds", type=at_least(2), default=6)
    parser.add_argument("--probe-mb", type=positive, default=1024, help="read to find the peak")
    options, settings, config = parser.parse_with_config(argv, DEFAULTS)
    sizes = Sizes(options.prompt, options.contexts, options.reply, options.rounds)
    run(config, settings, sizes, probe_mb=options.probe_mb)


if __name__ == "__main__":
    run_as_script(main)
