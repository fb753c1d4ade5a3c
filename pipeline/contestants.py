"""The things that a benchmark times, behind one call."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any, Protocol

import httpx
import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils.logging import disable_progress_bar

from conf.errors import UserError
from pipeline.client import Timed, stream
from pipeline.config import redact
from pipeline.stack import Model, Server
from pipeline.traffic import Logged
from serving.api.schemas import Chat, Completion
from serving.api.translate import translate
from serving.ops.select import usable_cores

Run = tuple[Timed, dict[str, int]]  # with the engine's counts for that request, if it is ours


class Contestant(Protocol):
    name: str

    async def run(self, request: Logged) -> Run: ...


@dataclass
class Ours:
    name: str
    server: Server
    client: httpx.AsyncClient
    speculation: bool

    async def run(self, request: Logged) -> Run:
        # A new salt, so that no contestant finds another's prompt in the prefix cache.
        own = {"speculation": self.speculation, "learn": False, "cache_salt": uuid.uuid4().hex}
        before = (await self.server.team.engine_status())["speculation"]
        timed = await stream(self.client, request.route, request.body | own)
        after = (await self.server.team.engine_status())["speculation"]
        return timed, {key: after[key] - before[key] for key in ("passes", "tokens", "drafted")}


@dataclass
class Peer:
    name: str
    client: httpx.AsyncClient
    model: str = ""

    async def introduce(self) -> None:
        try:
            self.model = (await self.client.get("/v1/models", timeout=10)).json()["data"][0]["id"]
        except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
            raise UserError(redact(f"the peer {self.name} lists no model: {error!r}")) from None

    async def run(self, request: Logged) -> Run:
        try:
            return await stream(
                self.client, request.route, request.body | {"model": self.model}
            ), {}
        except httpx.HTTPError as error:
            raise UserError(redact(f"the peer {self.name} failed: {error!r}")) from None


@dataclass
class Stopwatch:
    """A streamer for `generate`, which hands it the prompt and then each token."""

    times: list[float] = field(default_factory=list)

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    """`transformers.generate` in this process, in whichever dtype decodes faster here."""

    def __init__(self, model: Model, threads: int | None) -> None:
        disable_progress_bar()
        torch.set_num_threads(threads or usable_cores())
        self._served, trials = model.served, []
        for dtype in ("float32", "bfloat16"):
            self._network = AutoModelForCausalLM.from_pretrained(
                model.checkpoint.folder, dtype=dtype
            )
            self._network.generation_config = GenerationConfig()
            prompt = list(range(3, 3 + min(64, model.served.context // 2)))
            seconds = min(
                self._generate(prompt, max_new_tokens=12).decode_seconds for _ in range(3)
            )
            trials.append((seconds, dtype, self._network))
        _, dtype, self._network = min(trials)
        self.name = f"transformers {dtype}"

    async def run(self, request: Logged) -> Run:
        body = (Chat if "messages" in request.body else Completion).model_validate(request.body)
        ours = translate(body, self._served)[0]
        sampling = ours.sampling
        options: dict[str, Any] = {"eos_token_id": list(sampling.stop_tokens) or None}
        if sampling.temperature:
            options |= {"do_sample": True, "temperature": sampling.temperature, "top_k": 0}
        return self._generate(ours.prompt, max_new_tokens=sampling.max_tokens, **options), {}

    def _generate(self, prompt: list[int], **options: Any) -> Timed:
        ids, watch, start = torch.tensor([prompt]), Stopwatch(), time.perf_counter()
        out = self._network.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=watch, **options
        )
        reply = out[0, len(prompt) :].tolist()
        text = self._served.vocabulary.decode([t for t in reply if t not in self._served.eos])
        return Timed(text, len(reply), watch.times[1] - start, watch.times[-1] - watch.times[1])
