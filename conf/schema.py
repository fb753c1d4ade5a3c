"""Every config key, with its type, default and bounds. docs/configuration.md describes them.

Each layer is handed only its own section.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from conf.errors import UserError
from conf.registry import LIGHT_HEADS, POLICIES, PROPOSERS

if TYPE_CHECKING:
    SourceName = str
    PolicyName = str
    HeadName = str
else:
    SourceName = Literal[*PROPOSERS]
    PolicyName = Literal[*POLICIES]
    HeadName = Literal["eagle3", *LIGHT_HEADS]
LossName = Literal["forward_kl", "reverse_kl", "jsd", "tvd++", "acceptance"]

DEFAULT_TENANT = "default"
SECRETS = ("api.key", "api.admin_key")


def bounded(default: Any, low: float, high: float | None = None) -> Any:
    return field(default=default, metadata={"ge": low} | ({} if high is None else {"le": high}))


def is_tracking_server(uri: str | None) -> bool:
    """One stores artifacts itself. A bare database does not."""
    return (uri or "").startswith(("http://", "https://", "databricks"))


@dataclass(frozen=True)
class ApiConfig:
    key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    keys_file: str | None = None
    open: bool = False
    names: tuple[str, ...] = ()
    chat_template: str | None = None
    tool_format: Literal["auto", "hermes", "llama3_json"] = "auto"
    max_body_mb: float = bounded(16.0, 0.001)
    max_queue: int = bounded(1024, 1)
    client_seconds: float = bounded(30.0, 0.1, 86400)
    drain_seconds: float = bounded(20.0, 0)


@dataclass(frozen=True)
class EngineConfig:
    backend: Literal["auto", "cuda", "cpu", "avx512bf16", "avx512", "avx2", "portable", "torch"] = (
        "auto"
    )
    threads: int | None = bounded(None, 1, 256)
    exact: bool = True
    memory_share: float = bounded(0.8, 0.01, 1)
    context: int | None = bounded(None, 2)
    stuck_seconds: float = bounded(120.0, 3)
    # Unset, these four suit the back end: see serving/kv_cache/sizing.py.
    cache_tokens: int | None = bounded(None, 128)
    max_requests: int | None = bounded(None, 1)
    max_batch_tokens: int | None = bounded(None, 1)
    prefill_chunk: int | None = bounded(None, 1)
    prefix_cache: bool = True
    stream_ms: float = bounded(80.0, 0, 1000)


@dataclass(frozen=True)
class DraftConfig:
    sources: tuple[SourceName, ...] = ("request", "history", "table", "head")
    max_rows: int = bounded(16, 1, 512)
    tune: bool = True
    bandit: Literal["ucb", "exp3"] = "ucb"
    policy: PolicyName = "merged"
    verifier: Literal["match", "rejection", "distinct", "kseq"] = "match"
    width: int = bounded(3, 1, 64)
    depth: int = bounded(4, 1, 64)
    threshold: float = bounded(0.0, 0)
    corpus: tuple[str, ...] = ()
    head: HeadName = "eagle3"
    device: Literal["target", "cpu"] = "target"
    history_tokens: int = bounded(262144, 2)
    table_entries: int = bounded(131072, 2)
    head_depth: int = bounded(4, 1, 16)
    model: str | None = None
    model_depth: int = bounded(8, 1, 32)
    confidence: float = bounded(0.4, 0, 1)
    mapping: Literal["ngram", "direct", "string"] = "ngram"
    layer_groups: tuple[int, ...] = ()  # empty: 1, 2 and 4, as far as there are ranks
    group_error: float = bounded(0.13, 0, 1)

    def __post_init__(self) -> None:
        if not all(1 <= size <= 64 for size in self.layer_groups):
            raise UserError("draft.layer_groups: each size must be from 1 to 64")
        if self.verifier != "match" and (self.tune or self.policy != "sampled"):
            raise UserError(
                f"draft.verifier={self.verifier} needs draws that nothing cuts:"
                " draft.policy=sampled draft.tune=false"
            )
        if self.models > 1 or (self.models and "head" in self.sources):
            raise UserError("draft.sources may hold only one trained drafter: the head or a model")

    @property
    def models(self) -> int:
        return sum(name.startswith("model") for name in self.sources)

    @property
    def needs_corpus(self) -> bool:
        return not {"corpus", "code"}.isdisjoint(self.sources)


@dataclass(frozen=True)
class TrainConfig:
    enabled: bool = True
    stuck_seconds: float = bounded(600.0, 3)
    share: float = bounded(0.1, 0, 1)
    min_traces: int = bounded(48, 1)
    epochs: float = bounded(6.0, 0.1)
    round_steps: int = bounded(300, 1)
    batch_tokens: int = bounded(96, 1)
    learning_rate: float = bounded(2.5e-4, 0, 1)
    loss: LossName = "forward_kl"
    sharpness: float = bounded(2.0, 1, 16)
    patience: int = bounded(1200, 1)
    workers: int = bounded(1, 1, 64)
    zero: int = bounded(1, 0, 2)
    # For the head.
    unroll: int = bounded(3, 1, 8)
    vocabulary: int = bounded(4096, 2)
    start: str | None = None
    adapters: int = bounded(0, 0, 64)
    route: Literal["topic", "tenant"] = "topic"
    # For a small model.
    lora_rank: int = bounded(32, 0, 1024)


@dataclass(frozen=True)
class GateConfig:
    hold_out: float = bounded(0.1, 0.01, 0.5)
    min_conversations: int = bounded(4, 2)
    confidence: float = bounded(0.9, 0.5, 0.9999)


@dataclass(frozen=True)
class StoreConfig:
    trace_mb: float = bounded(128.0, 0.01)
    feature_mb: float = bounded(2048.0, 0.01)
    days: float = bounded(30.0, 1e-5, 36500)
    versions: int = bounded(10, 1)
    tokens_per_second: float | None = bounded(None, 0.001)

    @property
    def seconds(self) -> float:
        return self.days * 86400


@dataclass(frozen=True)
class PlacementConfig:
    device: Literal["auto", "cpu", "gpu"] = "auto"
    nodes: Literal["one", "any"] = "one"
    trainer: Literal["shared", "own"] = "shared"
    replicas: int | None = bounded(None, 1, 256)  # unset: one engine, without Ray Serve
    max_replicas: int | None = bounded(None, 1, 256)
    scale_seconds: float = bounded(30.0, 1)
    trial_seconds: float = bounded(300.0, 0)

    def __post_init__(self) -> None:
        if not self.replicas and (self.max_replicas or self.nodes == "any"):
            raise UserError(
                "placement.max_replicas and placement.nodes=any need placement.replicas"
            )
        if self.replicas and (self.max_replicas or self.replicas) < self.replicas:
            raise UserError("placement.max_replicas is less than placement.replicas")


@dataclass(frozen=True)
class RayConfig:
    address: str | None = None


@dataclass(frozen=True)
class RedisConfig:
    url: str | None = None


@dataclass(frozen=True)
class MlflowConfig:
    uri: str | None = None
    experiment: str | None = None


@dataclass(frozen=True)
class Config:
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    revision: str | None = None
    weights: Literal["checkpoint", "int8"] = "checkpoint"
    tensor_parallel: int = bounded(1, 1, 256)
    home: str | None = None
    host: str = "127.0.0.1"
    port: int = bounded(8000, 0, 65535)

    # For the commands other than serve.
    version: int | None = bounded(None, 1)
    adapter: int | None = bounded(None, 1)
    follow: bool = False
    traffic: str | None = None
    learn: str | None = None
    eval: str | None = None
    out: str | None = None
    limit: int | None = bounded(None, 1)
    eval_limit: int = bounded(16, 2)
    temperature: tuple[float, ...] = ()  # empty: the command's own default, as for clients
    clients: tuple[int, ...] = ()
    peers: tuple[str, ...] = ()
    warm_peers: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    train_seconds: float = bounded(120.0, 0.1)

    api: ApiConfig = ApiConfig()
    engine: EngineConfig = EngineConfig()
    draft: DraftConfig = DraftConfig()
    train: TrainConfig = TrainConfig()
    gate: GateConfig = GateConfig()
    store: StoreConfig = StoreConfig()
    placement: PlacementConfig = PlacementConfig()
    ray: RayConfig = RayConfig()
    redis: RedisConfig = RedisConfig()
    mlflow: MlflowConfig = MlflowConfig()

    def __post_init__(self) -> None:
        for key, low, high in (("temperature", 0, 2), ("clients", 1, 1024)):
            for value in getattr(self, key):
                if not low <= value <= high:
                    raise UserError(f"{key}={value}: it must be from {low} to {high}")
        redis = (self.redis.url or "").startswith(("redis://", "rediss://"))
        if self.placement.nodes == "any" and not (redis and is_tracking_server(self.mlflow.uri)):
            raise UserError(
                "several nodes share no disk, so they need redis.url=redis://… or rediss://…,"
                " and a tracking server as mlflow.uri"
            )
        if self.draft.models and not self.draft.model:
            raise UserError("draft.model=NAME is needed: the small model that is to draft")
        if self.draft.model and not (self.draft.models or self.methods):
            raise UserError(
                "draft.model drafts in place of the head; add method=osd or method=omnidraft"
            )
        other = self.draft.model or self.draft.head != "eagle3"
        if other and (self.train.start or self.train.adapters):
            raise UserError("train.start and train.adapters are for the EAGLE-3 head only")
