"""The model under test: one copy of its weights, on which any number of engines are built."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from conf.errors import UserError
from conf.schema import Config, DraftConfig
from pipeline.bench.workload import Body, to_engine_request
from pipeline.launch.model import open_model
from serving.api.errors import ApiError
from serving.core.request import Request
from serving.engine.builder import TraceSink
from serving.llm import LLM
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.ops.base import Backend
from serving.ops.select import select_backend
from serving.spec_decode.cost_model import CostModel

PLAIN = DraftConfig(sources=())


class BenchModel:
    """The weights are loaded when an engine first needs them."""

    def __init__(self, config: Config) -> None:
        opened = open_model(config)
        self.config = config
        self.checkpoint = opened.checkpoint
        self.served = opened.served
        self.tokenizer = opened.served.tokenizer
        self.drafter_spec = opened.drafter_spec
        self.corpora = opened.corpora

    @cached_property
    def backend(self) -> Backend:
        return select_backend(self.config.engine, self.checkpoint.spec.head_dim)

    @cached_property
    def target(self) -> CausalLM:
        return CausalLM(self.checkpoint, self.backend, int8=self.config.weights == "int8")

    def llm(
        self,
        draft: DraftConfig,
        *,
        drafter_spec: DrafterSpec | None = None,
        costs: CostModel | None = None,
        on_trace: TraceSink | None = None,
    ) -> LLM:
        """Build an engine that drafts as `draft` says. The other arguments are as for `LLM`."""
        return LLM(
            self.checkpoint,
            self.config.engine,
            draft,
            target=self.target,
            drafter_spec=drafter_spec or self.drafter_spec,
            decode=self.tokenizer.decode,
            corpora=self.corpora,
            costs=costs,
            on_trace=on_trace,
        )

    def requests(self, bodies: Iterable[Body], **fields: object) -> list[Request]:
        """Translate requests as the endpoint would, with `fields` added and a seed for each."""
        try:
            return [
                to_engine_request({**body, **fields, "seed": seed}, self.served)
                for seed, body in enumerate(bodies)
            ]
        except ApiError as reason:
            raise UserError(f"a request cannot be served: {reason}") from None


def with_cache_tokens(config: Config, default: int) -> Config:
    """Size the KV cache, unless the user has. On a GPU, one engine would otherwise fill it."""
    cache_tokens = config.engine.cache_tokens or default
    return replace(config, engine=replace(config.engine, cache_tokens=cache_tokens))
