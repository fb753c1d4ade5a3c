"""Every config key, with its type, default and bounds. docs/configuration.md describes them.

Each layer is handed only its own section.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

SourceName = Literal["request", "history", "head"]


def bounded(default: Any, low: float, high: float | None = None) -> Any:
    return field(default=default, metadata={"ge": low} | ({} if high is None else {"le": high}))


@dataclass(frozen=True)
class EngineConfig:
    backend: Literal["auto", "avx512", "avx2", "portable", "torch"] = "auto"
    threads: int | None = bounded(None, 1, 256)
    cache_tokens: int = bounded(8192, 128)
    max_requests: int = bounded(16, 1)
    max_batch_tokens: int = bounded(192, 1)
    prefill_chunk: int = bounded(48, 1)
    prefix_cache: bool = True


@dataclass(frozen=True)
class DraftConfig:
    sources: tuple[SourceName, ...] = ("request", "history", "head")
    max_rows: int = bounded(8, 1, 64)
    tune: bool = True
    history_tokens: int = bounded(262144, 2)
    head_depth: int = bounded(4, 1, 16)


@dataclass(frozen=True)
class TrainConfig:
    enabled: bool = True
    share: float = bounded(0.1, 0, 1)
    min_traces: int = bounded(48, 1)
    epochs: float = bounded(6.0, 0.1)
    round_steps: int = bounded(300, 1)
    batch_tokens: int = bounded(96, 1)
    learning_rate: float = bounded(2.5e-4, 0, 1)
    unroll: int = bounded(3, 1, 8)
    vocabulary: int = bounded(4096, 2)


@dataclass(frozen=True)
class GateConfig:
    hold_out: float = bounded(0.1, 0.01, 0.5)
    min_conversations: int = bounded(4, 2)
    confidence: float = bounded(0.9, 0.5, 0.9999)


@dataclass(frozen=True)
class StoreConfig:
    trace_mb: float = bounded(128.0, 0.01)
    feature_mb: float = bounded(2048.0, 0.01)


@dataclass(frozen=True)
class RayConfig:
    address: str | None = None


@dataclass(frozen=True)
class RedisConfig:
    url: str | None = None


@dataclass(frozen=True)
class MlflowConfig:
    uri: str | None = None


@dataclass(frozen=True)
class Config:
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    weights: Literal["checkpoint", "int8"] = "checkpoint"
    home: str | None = None
    host: str = "127.0.0.1"
    port: int = bounded(8000, 0, 65535)

    # For learn, bench and demo.
    traffic: str | None = None
    learn: str | None = None
    eval: str | None = None
    out: str | None = None
    limit: int | None = bounded(None, 1)
    eval_limit: int = bounded(16, 2)
    temperature: float = bounded(0.0, 0, 2)
    peers: tuple[str, ...] = ()

    engine: EngineConfig = EngineConfig()
    draft: DraftConfig = DraftConfig()
    train: TrainConfig = TrainConfig()
    gate: GateConfig = GateConfig()
    store: StoreConfig = StoreConfig()
    ray: RayConfig = RayConfig()
    redis: RedisConfig = RedisConfig()
    mlflow: MlflowConfig = MlflowConfig()
