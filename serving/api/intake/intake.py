"""Has the engine learn from a logged request: from its reply by prefill, or by answering it."""

import asyncio
import uuid
from collections import Counter
from contextlib import aclosing
from dataclasses import replace

from conf.keys import Tenant
from serving.api.body import Json
from serving.api.engine_client import EngineClient, UnavailableError
from serving.api.errors import ApiError
from serving.api.intake.replies import LoggedReply
from serving.api.intake.tokens import ParsedBody, parse_body, tokenize
from serving.api.openai.translate import MIN_TEMPERATURE, translate
from serving.api.served_model import ServedModel
from serving.core.outputs import FinishReason
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams

UNLIKELY = "the model finds its logged reply unlikely"


class Intake:
    """`counts` has how many replies were "logged", "unlikely" and "answered" by the engine."""

    def __init__(
        self, engine: EngineClient, model: ServedModel, replies: str, *, can_answer: bool = True
    ) -> None:
        """`replies` is the config key."""
        self._engine = engine
        self._model = model
        self._replies = replies
        self._can_answer = can_answer
        self.counts = Counter[str]()

    async def learn(self, body: Json, reply: LoggedReply | None, tenant: Tenant) -> None:
        """Wait until the engine has traced a request. Raise ApiError if it cannot be used."""
        parsed = await asyncio.to_thread(parse_body, body)
        why_not = "it has no logged reply"
        if reply and self._replies != "again":
            request = await asyncio.to_thread(self._logged_request, parsed, reply, tenant)
            if not request.logged_reply:
                why_not = "the chat template cannot write its logged reply"
            elif await self._run([request]) == "unlikely":
                why_not = UNLIKELY
                self.counts["unlikely"] += 1
            else:
                self.counts["logged"] += 1
                return
        if self._replies == "logged" or not self._can_answer:
            raise ApiError(why_not)
        if "temperature" not in body:  # greedy text is the quickest to learn from
            parsed = parsed.model_copy(update={"temperature": 0.0})
        await self._run(await asyncio.to_thread(translate, parsed, self._model, tenant))
        self.counts["answered"] += 1

    def _logged_request(self, body: ParsedBody, reply: LoggedReply, tenant: Tenant) -> Request:
        prompt, conversation, tokens = tokenize(body, reply, self._model)
        temperature = body.temperature if body.temperature >= MIN_TEMPERATURE else 0.0
        request = Request(
            uuid.uuid4().hex,
            prompt,
            SamplingParams(temperature=temperature, max_tokens=max(len(tokens), 1)),
            tenant=tenant.name,
            shared=tenant.learning == "shared",
            conversation=conversation,
            logged_reply=tuple(tokens),
            trusts_reply=self._replies == "logged",
        )
        return replace(request, lora=self._model.loras.get(self._model.listed_name(body.model), ""))

    async def _run(self, requests: list[Request]) -> FinishReason | None:
        finish = None
        async with aclosing(self._engine.generate(requests)) as outputs:
            async for output in outputs:
                if output.finish == "refused":
                    raise ApiError(str(output.error))
                if output.error:
                    raise UnavailableError(output.error)
                finish = output.finish
        return finish
