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
from pipeline.bench.servers.contestants import Contestant, as_engine_request
from pipeline.launch.model import OpenedModel
from pipeline.traffic.http_client import TimedReply
from pipeline.traffic.request_log import LoggedRequest
from serving.models.loader.loading import open_checkpoint
from serving.ops.select import usable_cores

LOOKUP = "transformers:lookup"
ASSISTED = "transformers:assisted:"
LOOKUP_TOKENS = 4


def assistant_folder(name: str, model: OpenedModel) -> Path | None:
    """Checks a peer's name, and fetches its assistant if it has one."""
    if name in ("transformers", LOOKUP):
        return None
    if not name.startswith(ASSISTED):
        raise UserError(
            f"a peer is a URL, transformers, {LOOKUP} or {ASSISTED}MODEL, not {redact(name)!r}"
        )
    assistant = open_checkpoint(name.removeprefix(ASSISTED))
    if assistant.spec.vocab_size != model.checkpoint.spec.vocab_size:
        raise UserError(f"the assistant of {name} has another vocabulary than the model")
    return assistant.folder


@dataclass
class Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each pass's tokens."""

    times: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        self.counts.append(tokens.numel())

    def end(self) -> None:
        pass


class Transformers(Contestant):
    batches = False

    def __init__(self, name: str, model: OpenedModel, network: Any, **options: Any) -> None:
        self.name = f"{name} ({str(network.dtype).removeprefix('torch.')})"
        self._served, self.network, self._options = model.served, network, options

    async def pid(self) -> int:
        return os.getpid()

    async def run(self, request: LoggedRequest) -> TimedReply:
        ours = as_engine_request(request, self._served)
        sampling = ours.sampling
        options: dict[str, Any] = {"eos_token_id": list(sampling.stop_tokens) or None}
        if sampling.temperature:
            options |= {"do_sample": True, "temperature": sampling.temperature, "top_k": 0}
        return self.generate(ours.prompt, max_new_tokens=sampling.max_tokens, **options)

    def generate(self, prompt: list[int], **options: Any) -> TimedReply:
        ids = torch.tensor([prompt], device=self.network.device)
        watch, start = Stopwatch(), time.perf_counter()
        out = self.network.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=watch, **options, **self._options
        )
        reply = out[0, len(prompt) :].tolist()
        text = self._served.tokenizer.decode([t for t in reply if t not in self._served.eos])
        first, last = watch.times[1], watch.times[-1]
        return TimedReply(text, len(reply), first - start, last - first, sum(watch.counts[2:]))


def load(names: Sequence[str], model: OpenedModel, threads: int | None) -> list[Transformers]:
    """In this process, on one copy of the weights, in whichever dtype decodes faster here."""
    if not names:
        return []
    disable_progress_bar()
    torch.set_num_threads(threads or usable_cores())
    prompt = list(range(3, 3 + min(64, model.served.context // 2)))

    def seconds(dtype: torch.dtype) -> float:
        trial = Transformers("", model, _network(model.checkpoint.folder, dtype))
        return min(trial.generate(prompt, max_new_tokens=12).decode_seconds for _ in range(3))

    dtype = torch.bfloat16
    if not torch.cuda.is_available():
        dtype = min(torch.float32, dtype, key=seconds)
    network, peers = _network(model.checkpoint.folder, dtype), []
    for name in names:
        options: dict[str, Any] = (
            {"prompt_lookup_num_tokens": LOOKUP_TOKENS} if name == LOOKUP else {}
        )
        if folder := assistant_folder(name, model):
            options["assistant_model"] = _network(folder, dtype)
        peers.append(Transformers(name, model, network, **options))
    return peers


def _network(folder: Path, dtype: torch.dtype) -> Any:
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    network.generation_config = GenerationConfig()  # the request alone decides
    return network.to("cuda" if torch.cuda.is_available() else "cpu")
