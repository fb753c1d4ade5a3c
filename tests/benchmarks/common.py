"""What the benchmarks of the default model share."""

from itertools import islice

from conf.schema import Config, EngineConfig
from pipeline.stack import open_model
from pipeline.traffic import Traffic
from serving.api.schemas import Chat
from serving.api.translate import translate
from serving.models.target import Target
from serving.ops.select import select_backend


class Subject:
    def __init__(self, backend="auto", int8=False):
        self.model = open_model(Config())
        self.checkpoint, self.vocabulary = self.model.checkpoint, self.model.served.vocabulary
        backend = select_backend(EngineConfig(backend), self.checkpoint.spec.head_dim)
        self.target = Target(self.checkpoint, backend, int8=int8)

    def request(self, body):
        """As the endpoint would hand it to the engine."""
        return translate(Chat.model_validate(body), self.model.served)[0]


def bodies(file, count=None):
    return [logged.body for logged in islice(Traffic("traffic", file, count), count)]
