"""`transformers.generate` as a contestant: plain, with prompt lookup, or with an assistant."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from conf.errors import UserError, redact
from pipeline.bench.servers.contestants import Contestant
from pipeline.bench.workload import to_engine_request
from pipeline.launch.model import OpenedModel
from pipeline.traffic.http_client import TimedReply
from pipeline.traffic.request_log import LoggedRequest
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.loading import open_checkpoint
from serving.ops.select import usable_cores

LOOKUP = "transformers:lookup"
ASSISTED = "transformers:assisted:"
LOOKUP_TOKENS = 4


@dataclass
class TimingStreamer:
    """A streamer for `generate`, which hands it the prompt and then each pass's tokens."""

    times: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


class TransformersPeer(Contestant):
    can_batch = False

    def __init__(self, name: str, model: OpenedModel, network: Any, **options: Any) -> None:
        """`network` is a model of transformers, and `options` are for its `generate`."""
        self.name = f"{name} ({str(network.dtype).removeprefix('torch.')})"
        self._served = model.served
        self._network = network
        self._options = options

    async def pid(self) -> int:
        return os.getpid()

    async def run(self, request: LoggedRequest) -> TimedReply:
        translated = to_engine_request(request.body, self._served)
        sampling = translated.sampling
        options: dict[str, Any] = {"eos_token_id": list(sampling.stop_tokens) or None}
        if sampling.temperature:
            options |= {"do_sample": True, "temperature": sampling.temperature, "top_k": 0}
        return self.generate(translated.prompt, max_new_tokens=sampling.max_tokens, **options)

    def generate(self, prompt: list[int], **options: Any) -> TimedReply:
        ids = torch.tensor([prompt], device=self._network.device)
        streamer = TimingStreamer()
        started_at = time.perf_counter()
        output = self._network.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options, **self._options
        )
        reply = output[0, len(prompt) :].tolist()
        shown = [token for token in reply if token not in self._served.eos]
        first_token_at, last_token_at = streamer.times[1], streamer.times[-1]
        return TimedReply(
            text=self._served.tokenizer.decode(shown),
            tokens=len(reply),
            first_token_seconds=first_token_at - started_at,
            decode_seconds=last_token_at - first_token_at,
            decoded=sum(streamer.counts[2:]),
        )


def assistant_folder(name: str, model: OpenedModel) -> Path | None:
    """Check a peer's name, and fetch its assistant model if it has one."""
    _check_loadable(model.checkpoint, name)
    if name in ("transformers", LOOKUP):
        return None
    if not name.startswith(ASSISTED):
        raise UserError(
            f"a peer is a URL, transformers, {LOOKUP} or {ASSISTED}MODEL, not {redact(name)!r}"
        )
    assistant = open_checkpoint(name.removeprefix(ASSISTED))
    _check_loadable(assistant, name)
    if assistant.spec.vocab_size != model.checkpoint.spec.vocab_size:
        raise UserError(f"the assistant of {name} has another vocabulary than the model")
    return assistant.folder


def _check_loadable(checkpoint: Checkpoint, name: str) -> None:
    if type(checkpoint) is not Checkpoint:
        raise UserError(f"the peer {redact(name)!r} is not a URL, so it needs 16-bit safetensors")


def load_peers(
    names: Sequence[str], model: OpenedModel, threads: int | None
) -> list[TransformersPeer]:
    """Load the named peers into this process, on one copy of the weights."""
    if not names:
        return []
    disable_progress_bar()
    torch.set_num_threads(threads or usable_cores())
    dtype = _fastest_dtype(model)
    network = _load_network(model.checkpoint.folder, dtype)
    peers = []
    for name in names:
        options: dict[str, Any] = {}
        if name == LOOKUP:
            options["prompt_lookup_num_tokens"] = LOOKUP_TOKENS
        if folder := assistant_folder(name, model):
            options["assistant_model"] = _load_network(folder, dtype)
        peers.append(TransformersPeer(name, model, network, **options))
    return peers


def _fastest_dtype(model: OpenedModel) -> torch.dtype:
    """Find which dtype transformers decodes faster in here, so that the comparison is fair."""
    if torch.cuda.is_available():
        return torch.bfloat16
    prompt = list(range(3, 3 + min(64, model.served.context // 2)))

    def decode_seconds(dtype: torch.dtype) -> float:
        peer = TransformersPeer("", model, _load_network(model.checkpoint.folder, dtype))
        return min(peer.generate(prompt, max_new_tokens=12).decode_seconds for _ in range(3))

    return min(torch.float32, torch.bfloat16, key=decode_seconds)


def _load_network(folder: Path, dtype: torch.dtype) -> Any:
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    network.generation_config = GenerationConfig()  # the request alone decides
    return network.to("cuda" if torch.cuda.is_available() else "cpu")
