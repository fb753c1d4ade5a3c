"""What the benchmarks share."""

from functools import cached_property
from itertools import islice

from conf.schema import Config, EngineConfig
from pipeline.launch.model import open_model
from pipeline.traffic.request_log import RequestLog
from serving.api.openai.protocol import ChatCompletionRequest
from serving.api.openai.translate import translate
from serving.models.causal_lm import CausalLM
from serving.ops.select import select_backend


class Subject:
    def __init__(self, backend="auto", int8=False, config=None):
        self.model, self._backend, self._int8 = open_model(config or Config()), backend, int8
        self.checkpoint, self.vocabulary = self.model.checkpoint, self.model.served.tokenizer

    @cached_property
    def backend(self):
        return select_backend(EngineConfig(self._backend), self.checkpoint.spec.head_dim)

    @cached_property
    def target(self):
        return CausalLM(self.checkpoint, self.backend, int8=self._int8)

    def request(self, body):
        """As the endpoint would hand it to the engine."""
        return translate(ChatCompletionRequest.model_validate(body), self.model.served)[0]


def bodies(file, count=None):
    return [logged.body for logged in islice(RequestLog("traffic", file, count), count)]
