"""Every config key, with its type, default and bounds. docs/configuration.md says more of each.

`Config`, at the end, has the top-level keys. Each other class is a section: `draft.max_rows` is
`DraftConfig.max_rows`. Each layer of the code is handed only its own section.

The target is the model being served. A drafter is a trained network that guesses its next tokens:
a head on the target's hidden states, or a small model. A trace is a finished request, kept to
train on.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from conf.errors import UserError
from conf.registry import HEADS, POLICIES, PROPOSERS

# The names that conf/registry.py lists. A type checker cannot follow a computed Literal.
if TYPE_CHECKING:
    SourceName = str
    PolicyName = str
    HeadName = str
else:
    SourceName = Literal[*PROPOSERS]
    PolicyName = Literal[*POLICIES]
    HeadName = Literal[*HEADS]
LossName = Literal["forward_kl", "reverse_kl", "jsd", "tvd++", "acceptance"]
BackendName = Literal[
    "auto", "cuda", "cpu", "avx512bf16", "avx512", "avx2", "dotprod", "portable", "torch"
]
ToolFormatName = Literal[
    "auto",
    "hermes",
    "qwen3_xml",
    "qwen3_coder",
    "llama3_json",
    "mistral",
    "granite",
    "gemma4",
    "openai",
]
ReasoningFormatName = Literal["auto", "qwen3", "deepseek_r1", "mistral", "gemma4", "openai_gptoss"]
ExportFormat = Literal["llama.cpp", "vllm", "sglang"]
KvCacheType = Literal["auto", "float32", "float16"]

DEFAULT_TENANT = "default"
SECRETS = ("api.key", "api.admin_key", "api.upstream_key")  # never printed


def bounded(default: Any, low: float, high: float | None = None) -> Any:
    """Declare a number that must be from `low` to `high`, inclusive."""
    bounds = {"ge": low} if high is None else {"ge": low, "le": high}
    return field(default=default, metadata=bounds)


def is_tracking_server(uri: str | None) -> bool:
    """Return whether an MLflow URI names a server, which stores artifacts, or a bare database."""
    return is_http_url(uri or "")


def server_root(url: str) -> str:
    """Return the root of a server whose URL is given with or without /v1."""
    return url.rstrip("/").removesuffix("/v1")


def is_http_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


@dataclass(frozen=True)
class ApiConfig:
    """The HTTP server."""

    key: str | None = field(default=None, repr=False)  # clients must send it as a bearer token
    admin_key: str | None = field(default=None, repr=False)  # the key for /admin
    upstream_key: str | None = field(default=None, repr=False)  # the key that `upstream` takes
    keys_file: str | None = None  # a YAML file of tenants and their keys
    open: bool = False  # allow a host beyond loopback without any key
    names: tuple[str, ...] = ()  # the names that the model is served under; empty: `model`
    chat_template: str | None = None  # a Jinja file, or the template itself; unset: the model's
    chat_template_kwargs: str | None = None  # a JSON object of defaults for its variables
    tool_format: ToolFormatName = "auto"  # how the model writes a call
    # How the model marks its reasoning. If set, chat completions return that apart from the answer.
    reasoning_parser: ReasoningFormatName | None = None
    strict: bool = False  # refuse a request that has an unknown field
    allowed_origins: tuple[str, ...] = ()  # web pages that may call the server (CORS), or `*`
    ssl_certfile: str | None = None  # a PEM certificate chain, which turns TLS on
    ssl_keyfile: str | None = None  # its private key, unless that is in the same file
    # Where a request's sampling gets its defaults: `auto` is the model's generation_config.json.
    generation_config: str = "vllm"  # or a folder
    sampling_defaults: str | None = None  # a JSON object, which wins over that file
    max_body_mb: float = bounded(16.0, 0.001)  # a larger request gets a 413
    max_queue: int = bounded(1024, 1)  # choices running or waiting, beyond which requests get a 429
    # How long a client may take to send its body, or may go without reading.
    client_seconds: float = bounded(30.0, 0.1, 86400)
    drain_seconds: float = bounded(20.0, 0)  # how long open requests get to finish after SIGTERM


@dataclass(frozen=True)
class EngineConfig:
    """The kernels, the KV cache and the scheduler."""

    backend: BackendName = "auto"  # `cpu` is the fastest of the CPU kernels that run here
    threads: int | None = bounded(None, 1, 256)  # for each rank; unset: a share of the cores
    exact: bool = True  # on a GPU, false uses cuBLAS, whose results depend on the batch
    memory_share: float = bounded(0.8, 0.01, 1)  # of a GPU's memory, for weights and cache
    context: int | None = bounded(None, 2)  # the most tokens in a prompt and its reply
    stuck_seconds: float = bounded(120.0, 3)  # a longer step gets the engine restarted
    # Unset, the next four are chosen for the back end, in serving/kv_cache/sizing.py.
    cache_tokens: int | None = bounded(None, 128)  # the size of the KV cache
    max_requests: int | None = bounded(None, 1)  # in one batch; the rest wait
    max_batch_tokens: int | None = bounded(None, 1)  # prompt tokens in a pass with no decoding
    prefill_chunk: int | None = bounded(None, 1)  # prompt tokens in a pass that also decodes
    prefix_cache: bool = True  # reuse the KV cache of equal prefixes
    stream_ms: float = bounded(80.0, 0, 1000)  # the least time between two chunks of a stream
    kv_cache: KvCacheType = "auto"  # on a CPU; auto: float16 for quantised weights, else float32


@dataclass(frozen=True)
class DraftConfig:
    """Speculative decoding. `method=NAME` sets these from a file in conf/method."""

    # The proposers of draft tokens. These four are suffix indexes of the request and of past
    # replies, a table of the target's past predictions, and the trained head.
    sources: tuple[SourceName, ...] = ("request", "history", "table", "head")
    # The most tokens of one request in a forward pass: its newest token, and its draft tokens.
    max_rows: int = bounded(16, 1, 512)
    tune: bool = True  # draft only as much as pays; false always drafts up to `max_rows`
    bandit: Literal["ucb", "exp3"] = "ucb"  # how the tuner chooses which proposers to run
    policy: PolicyName = "merged"  # how the proposals are grown into a draft tree
    # Any but `match` is a form of rejection sampling: the same distribution, but not a seed's text.
    verifier: Literal["match", "rejection", "distinct", "kseq"] = "match"

    # The next three shape the trees of the papers' presets.
    width: int = bounded(3, 1, 64)  # the children of a node, or the beams
    depth: int = bounded(4, 1, 64)  # of the deepest node
    threshold: float = bounded(0.0, 0)  # where a draft ends, by the policy's own measure

    corpus: tuple[str, ...] = ()  # files and folders for the sources `corpus` and `code`
    head: HeadName = "eagle3"  # the head's architecture
    device: Literal["target", "cpu"] = "target"  # where the source `model_ahead` runs
    history_tokens: int = bounded(262144, 2)  # the size of each tenant's index of past replies
    table_entries: int = bounded(131072, 2)  # the size of each tenant's token table
    # All tenants' indexes, and their tables, hold this many times one tenant's. The idlest go.
    full_indexes: int = bounded(16, 1)
    head_depth: int = bounded(4, 1, 16)  # how deep the head drafts
    # A small pretrained model with the target's vocabulary, which drafts in the head's place while
    # it is the faster: a hub name or a folder, `auto` for a known one, or `none`.
    sibling: str = "auto"
    mtp: bool = True  # the default method drafts with the target's own MTP head, if it has one
    # A 16-bit target on a CPU may draft with a 4-bit copy of itself, for 28% more memory.
    self_draft: bool = True

    # The rest are for a small draft model.
    model: str | None = None  # a hub name or a folder
    model_depth: int = bounded(8, 1, 32)  # its most passes in a step, and a sibling's or a copy's
    confidence: float = bounded(0.4, 0, 1)  # the chain ends once it is less likely to be right
    # How its tokens become the target's, if their vocabularies differ.
    mapping: Literal["ngram", "direct", "string"] = "ngram"
    # EasySpec: how many of its layers run side by side, one on each rank. The tuner chooses among
    # these sizes. Empty: 1, 2 and 4, as far as there are ranks.
    layer_groups: tuple[int, ...] = ()
    group_error: float = bounded(0.13, 0, 1)  # the most total variation that grouping may cause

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
        """How many of the sources draft with a small model."""
        return sum(1 for name in self.sources if name.startswith("model"))

    @property
    def needs_corpus(self) -> bool:
        return "corpus" in self.sources or "code" in self.sources


@dataclass(frozen=True)
class TrainConfig:
    """Online distillation of the drafter from the traces."""

    enabled: bool = True  # false still serves the stored drafter, and still indexes replies
    stuck_seconds: float = bounded(600.0, 3)  # a trainer that is silent for longer is restarted
    share: float = bounded(0.1, 0, 1)  # of the time for which it may run beside requests
    min_traces: int = bounded(48, 1)  # needed before the first step
    epochs: float = bounded(6.0, 0.1)  # how often each trace is trained on, on average
    round_steps: int = bounded(300, 1)  # the most steps between two candidates for promotion
    batch_tokens: int = bounded(96, 1)  # reply tokens in a step
    learning_rate: float = bounded(2.5e-4, 0, 1)
    loss: LossName = "forward_kl"
    sharpness: float = bounded(2.0, 1, 16)  # the target's probabilities are raised to this power
    patience: int = bounded(1200, 1)  # steps with no promotion, after which the trainer sleeps
    # The most tokens that an idle target writes to train on, for each token of real replies.
    practice: float = bounded(2.0, 0)
    workers: int = bounded(1, 1, 64)  # data-parallel processes
    zero: int = bounded(1, 0, 2)  # DeepSpeed's ZeRO stage, for several workers

    # For the head.
    unroll: int = bounded(3, 1, 8)  # draft depths that are trained together
    vocabulary: int = bounded(4096, 2)  # tokens that it can propose, chosen from the traffic
    freeze_shapes: bool = False  # keep its first vocabulary, and the first export's kind of drafter
    start: str | None = None  # a published EAGLE-3 head to start from
    adapters: int = bounded(0, 0, 64)  # the most kinds of traffic that get neurons of their own
    route: Literal["topic", "tenant"] = "topic"  # what a kind of traffic is

    # For a small model.
    lora_rank: int = bounded(32, 0, 1024)  # 0 trains its layers in full


@dataclass(frozen=True)
class GateConfig:
    """The test on held-out traces that a candidate must pass to replace the served drafter."""

    hold_out: float = bounded(0.1, 0.01, 0.5)  # the share of conversations never trained on
    min_conversations: int = bounded(4, 2)  # held-out ones needed before the first step
    confidence: float = bounded(0.9, 0.5, 0.9999)  # that the candidate is the better one


@dataclass(frozen=True)
class StoreConfig:
    """Limits on what is stored."""

    trace_mb: float = bounded(128.0, 0.01)
    feature_mb: float = bounded(2048.0, 0.01)  # the target's hidden states for those traces
    days: float = bounded(30.0, 1e-5, 36500)  # how long traces, features and indexed replies stay
    versions: int = bounded(10, 1)  # how many of the newest drafters stay in the registry
    tokens_per_second: float | None = bounded(None, 0.001)  # traces are sampled down to this rate

    @property
    def seconds(self) -> float:
        """`days`, in seconds."""
        return self.days * 86400


@dataclass(frozen=True)
class PlacementConfig:
    """Where the engines and the trainer run. `placement=NAME` sets these from conf/placement."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    nodes: Literal["one", "any"] = "one"  # the command's own node, or any in the Ray cluster
    trainer: Literal["shared", "own"] = "shared"  # an engine's device when idle, or its own
    replicas: int | None = bounded(None, 1, 256)  # unset: one engine, without Ray Serve
    max_replicas: int | None = bounded(None, 1, 256)  # turns autoscaling on
    # HTTP processes for the replicas. Unset: the command's own process serves HTTP.
    front_ends: int | None = bounded(None, 1, 256)
    scale_seconds: float = bounded(30.0, 1)  # how long a load must last to add a replica
    # The longest that one replica tries a new drafter before the others get it.
    trial_seconds: float = bounded(300.0, 0)

    def __post_init__(self) -> None:
        if not self.replicas and (self.max_replicas or self.nodes == "any"):
            raise UserError(
                "placement.max_replicas and placement.nodes=any need placement.replicas"
            )
        if self.front_ends and not self.replicas:
            raise UserError("placement.front_ends needs placement.replicas")
        if self.replicas and self.max_replicas and self.max_replicas < self.replicas:
            raise UserError("placement.max_replicas is less than placement.replicas")


@dataclass(frozen=True)
class RayConfig:
    address: str | None = None  # an existing cluster; unset: a private Ray, or a Ray job's cluster


@dataclass(frozen=True)
class RedisConfig:
    url: str | None = None  # an existing server for the traces; unset: a private one


@dataclass(frozen=True)
class MlflowConfig:
    uri: str | None = None  # an existing server or database; unset: SQLite under `home`
    experiment: str | None = None  # where `bench` logs its run

    def __post_init__(self) -> None:
        if (self.uri or "").startswith("databricks"):
            raise UserError(
                "mlflow.uri: Databricks needs other names for experiments and models than"
                " draftloop's; give the URL of a tracking server, or of a database"
            )


@dataclass(frozen=True)
class LogConfig:
    level: Literal["debug", "info", "warning", "error"] = "info"
    format: Literal["text", "json"] = "text"  # `json` writes one object on each line
    stats_seconds: float = bounded(60.0, 0)  # between two lines on speed; 0 writes none


@dataclass(frozen=True)
class Config:
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"  # a hub name, a folder or a GGUF file
    revision: str | None = None  # its branch, tag or commit on the hub
    tokenizer: str | None = None  # a hub name or a folder; unset: the model's own
    download_dir: str | None = None  # where the hub's files are cached; unset: its usual folder
    hf_overrides: str | None = None  # a JSON object of changes to the model's config
    loras: tuple[str, ...] = ()  # LoRA adapters as NAME=DIR, which a request chooses by its `model`
    weights: Literal["checkpoint", "int8", "int4"] = "checkpoint"  # or round them as they load
    tensor_parallel: int = bounded(1, 1, 256)  # the ranks that the target is split across
    home: str | None = None  # the folder of all local state; unset: in ~/.local/share/draftloop
    host: str = "127.0.0.1"
    port: int = bounded(8000, 0, 65535)

    # For speeding up another server. Each comment starts with the commands that read the key.
    upstream: str | None = None  # serve: its URL, to pass requests to; learn, drafters: to time
    # learn, a tap: take its replies as `logged`, or answer `again`, as `auto` does if unlikely
    replies: Literal["auto", "logged", "again"] = "auto"
    # learn, a tap: what runs the target: `transformers`, or the URL of a vLLM that saves its states
    features: str = "auto"
    format: ExportFormat | None = None  # drafters, learn, a tap: the server to export for
    corpus: bool = False  # as `format`: export the learned replies too
    row_costs: tuple[float, ...] = ()  # as `format`, forecast: its passes' times at 1, 2, 3… rows
    on_export: str | None = None  # as `format`: a command to run after each export

    # For the commands other than serve. Each comment starts with the commands that read the key.
    version: int | None = bounded(None, 1)  # drafters: the version to act on
    adapter: int | None = bounded(None, 1)  # drafters: the adapter to export
    from_home: str | None = None  # drafters: the home to import a version from
    follow: bool = False  # learn: keep reading the log as it grows
    traffic: str | None = None  # learn, forecast: the request log
    batch_output: str | None = None  # learn, forecast: the replies, if that is a batch's input
    tenant: str | None = None  # learn: whose log it is; drafters: whose replies to export
    learn: str | None = None  # bench: the request log to learn from
    eval: str | None = None  # bench: the request log to time
    out: str | None = None  # bench, demo, forecast: the report; otherwise the folder to export to
    limit: int | None = bounded(None, 1)  # learn, bench, demo: how many requests to learn from
    eval_limit: int = bounded(16, 2)  # bench, demo: requests to time at each load and temperature
    temperature: tuple[float, ...] = ()  # learn, bench, demo: empty is the command's own default
    clients: tuple[int, ...] = ()  # bench, demo: the loads to time; empty as for temperature
    peers: tuple[str, ...] = ()  # bench: other servers to time, by URL, or `transformers`
    warm_peers: tuple[str, ...] = ()  # bench: more URLs, which are first sent the `learn` log
    ablations: bool | None = None  # bench, demo: also time the indexes alone, and before training
    methods: tuple[str, ...] = ()  # bench: rank these presets, or `all`
    train_seconds: float = bounded(120.0, 0.1)  # bench: the training that each of those gets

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
    log: LogConfig = LogConfig()

    def __post_init__(self) -> None:
        _check_each("temperature", self.temperature, 0, 2)
        _check_each("clients", self.clients, 1, 1024)
        _check_each("row_costs", self.row_costs, 1e-9, 1e9)
        if len(self.row_costs) == 1:
            raise UserError(
                "row_costs needs the times of a pass with one row, and with two at least"
            )
        if self.upstream and not is_http_url(self.upstream):
            raise UserError("upstream must be a URL that starts with http:// or https://")
        if self.features not in ("auto", "transformers") and not is_http_url(self.features):
            raise UserError("features must be auto, transformers, or the URL of a vLLM server")
        if self.corpus and self.format not in ("llama.cpp", "sglang"):
            raise UserError("corpus=true needs format=llama.cpp or format=sglang: vLLM loads none")
        redis_over_network = (self.redis.url or "").startswith(("redis://", "rediss://"))
        stores_are_shared = redis_over_network and is_tracking_server(self.mlflow.uri)
        if self.placement.nodes == "any" and not stores_are_shared:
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
        is_eagle3 = not self.draft.model and self.draft.head == "eagle3"
        if (self.train.start or self.train.adapters) and not is_eagle3:
            raise UserError("train.start and train.adapters are for the EAGLE-3 head only")
        if self.draft.sibling not in ("auto", "none") and not (
            self.can_use_sibling or self.methods
        ):
            raise UserError(
                "draft.sibling is for the default method, without train.start or train.adapters"
            )

    @property
    def can_use_sibling(self) -> bool:
        """Whether the config leaves the kind of drafter open, as the default method does."""
        draft = self.draft
        is_default = draft.sources == DraftConfig.sources and draft.policy == DraftConfig.policy
        return (
            is_default and draft.head == "eagle3" and not (self.train.start or self.train.adapters)
        )


def _check_each(key: str, values: tuple[float, ...], low: float, high: float) -> None:
    for value in values:
        if not low <= value <= high:
            raise UserError(f"{key}={value}: it must be from {low} to {high}")
