"""Opens as much of a model as is at hand: its tokenizer, and its weights if they are on disk."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from conf.errors import UserError
from conf.schema import Config
from pipeline.bench.model import PLAIN, with_cache_tokens
from pipeline.launch.model import OpenedModel, chat_template, open_model
from serving.api.served_model import ServedModel
from serving.llm import LLM
from serving.models.loader.loading import open_tokenizer
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.cost_model import CostModel

log = logging.getLogger(__name__)

ANY_CONTEXT = 1 << 18


@dataclass(frozen=True)
class ModelAtHand:
    served: ServedModel
    opened: OpenedModel | None  # None without weights that the engine runs


def open_what_is_there(config: Config) -> ModelAtHand:
    """Fetch at most the tokenizer."""
    try:
        opened = open_model(replace(config, features="auto"), fetch=False)
    except UserError as reason:
        name = config.tokenizer or config.model
        if ":" in name or name.endswith(".gguf"):
            raise UserError(f"{reason}; or name the original model as tokenizer=NAME") from None
        log.info("Using only the tokenizer: %s", str(reason).partition("; use ")[0])
        return ModelAtHand(_from_tokenizer(config, name), None)
    return ModelAtHand(opened.served, opened)


def measure_costs(config: Config, model: OpenedModel) -> CostModel | None:
    """Load the weights, and time the engine's passes on this machine, if they fit it."""
    engine = with_cache_tokens(config, 2048).engine
    try:
        llm = LLM(model.checkpoint, engine, PLAIN, int8=config.weights == "int8", decode=str)
    except UserError as reason:
        log.info("This machine's costs are not measured: %s", reason)
        return None
    curve = llm.engine.speculator.costs.curve()
    return CostModel(list(curve), list(curve.values()))


def starting_drafter(config: Config, model: OpenedModel) -> str:
    spec = model.drafter_spec
    if spec.small or spec.start:
        return str(config.draft.model or config.train.start)
    if spec.sibling:
        return f"the sibling {_name_of(spec.sibling.folder)}, from the first request"
    if spec.head == "mtp":
        return "the model's own MTP head, from the first request"
    head = f"a new head, which it trains once there are {config.train.min_traces} traces"
    return f"a 4-bit copy of the model on a CPU, and {head}" if spec.self_drafts else head


def _name_of(folder: Path) -> str:
    """Return a hub model's name from its place in the cache, or else the folder."""
    cached = folder.parent.parent.name
    is_cached = cached.startswith("models--")
    return cached.removeprefix("models--").replace("--", "/") if is_cached else str(folder)


def _from_tokenizer(config: Config, name: str) -> ServedModel:
    tokenizer = open_tokenizer(name)
    vocab_size = max(tokenizer.vocabulary().values()) + 1
    eos = [] if tokenizer.eos is None else [tokenizer.eos]
    return ServedModel(
        root=config.model,
        names=(config.model,),
        tokenizer=tokenizer,
        chat_template=chat_template(config, tokenizer),
        grammars=GrammarCompiler(tokenizer.serialise(), vocab_size, eos),
        vocab_size=vocab_size,
        context=config.engine.context or ANY_CONTEXT,
        eos=frozenset(eos),
    )
