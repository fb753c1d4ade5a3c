"""The real HTTP server over an engine in this process, with no Ray, Redis or trainer."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future
from functools import partial

import httpx
import openai

from conf.keys import Keyring
from pipeline.launch.port import reserve_port, url_of
from serving.api.server import serve_http
from serving.core.outputs import RequestOutput
from serving.engine.loop import EngineLoop
from serving.llm import LLM
from serving.spec_decode.cost_model import CostModel

PARTS = ("engine", "traces", "home", "trainer", "registry", "drafting", "erasure")


class ClosableLoop(EngineLoop):
    """Ends quietly when `emit` raises SystemExit, which is how an engine's thread is stopped."""

    def _run(self):
        with contextlib.suppress(SystemExit):
            super()._run()


class InProcessEngineClient:
    """An `EngineClient` that steps an `LLM` on a thread. Its traces are only kept in a list."""

    unavailable_reason = None

    def __init__(self, model, config):
        """Call it on the event loop that is to use it."""
        self.traces = []
        self.llm = LLM(
            model.checkpoint,
            config.engine,
            config.draft,
            decode=partial(model.served.tokenizer.decode, skip_special_tokens=True),
            grammars=model.served.grammars,
            on_trace=lambda trace, *_: self.traces.append(trace),
            costs=CostModel([1, 99], [1, 2]),
        )
        self._queues = {}  # by the id of each open request
        self._closed = False
        self._event_loop = asyncio.get_running_loop()
        self._engine_loop = ClosableLoop(self.llm.engine, self._emit)

    async def generate(self, requests):
        engine, queue = self.llm.engine, asyncio.Queue()
        unfinished = {request.id for request in requests}
        self._queues |= dict.fromkeys(unfinished, queue)
        try:
            seqs = [engine.prepare(request) for request in requests]
            await self._between_steps(lambda: [engine.add(seq) for seq in seqs])
            while unfinished:
                output = await queue.get()
                if output.finish:
                    unfinished.discard(output.id)
                yield output
        finally:
            for request in requests:
                del self._queues[request.id]
            if unfinished:
                await self._between_steps(lambda: [engine.abort(id_) for id_ in unfinished])

    def fail_all(self, reason):
        self._deliver([RequestOutput(id_, finish="lost", error=reason) for id_ in self._queues])

    async def engine_status(self):
        return await self._between_steps(self.llm.core.status)

    async def status(self, seconds):
        status = await self.engine_status()
        return {
            **status,
            "engine": {"restarts": 0, **status["engine"]},
            "traces": {"stored": len(self.traces), "dropped": 0, "unsampled": 0, "error": None},
            "trainer": {"state": "off", "error": None, "steps": None, "restarts": 0},
            "parts": dict.fromkeys(PARTS),
        }

    async def erase(self, tenant, seconds):
        await self._between_steps(lambda: self.llm.core.erase(tenant))
        self.traces[:] = [trace for trace in self.traces if trace.tenant != tenant]
        return True

    async def close(self):
        """End the engine's thread, at its next heartbeat, so that its weights are freed."""
        await self._between_steps(lambda: setattr(self, "_closed", True))

    async def _between_steps(self, call):
        return await asyncio.to_thread(self._engine_loop.between_steps, call)

    def _emit(self, outputs):
        if self._closed:
            raise SystemExit
        self._event_loop.call_soon_threadsafe(self._deliver, outputs)

    def _deliver(self, outputs):
        for output in outputs:
            if output.id in self._queues:
                self._queues[output.id].put_nowait(output)


class InProcessServer:
    """Serves an opened model on loopback, from a thread, for the length of a `with` block."""

    def __init__(self, model, config):
        self._model = model
        self._config = config
        self._listener = reserve_port("127.0.0.1", 0)
        self._started = Future()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self.url = url_of(self._listener)
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http
        )

    def __enter__(self):
        self._thread.start()
        self._started.result()
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()

    def stop(self):
        """Drain the open requests, as after SIGTERM."""
        self._stopping.set()
        self._thread.join()

    def status(self):
        return self.http.get("/admin/status").json()

    def chat(self, body, **options):
        reply = self.http.post("/v1/chat/completions", json={"temperature": 0} | body | options)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["message"]["content"]

    async def _serve(self):
        api = self._config.api
        try:
            engine = InProcessEngineClient(self._model, self._config)
            async with serve_http(engine, self._model.served, self._listener, api, Keyring(api)):
                self._started.set_result(None)
                await asyncio.to_thread(self._stopping.wait)
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
        else:
            await engine.close()
