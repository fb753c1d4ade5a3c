"""Opens the model, its tokenizer and its drafter, without loading any weights."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from conf.documents import read_text
from conf.errors import UserError
from conf.schema import Config
from pipeline.launch.sampling_defaults import json_object, sampling_defaults
from pipeline.traffic.corpus import SEPARATOR, read_corpus
from serving.api.chat.template import ChatTemplate
from serving.api.served_model import ServedModel
from serving.distributed.sharding import shard_heads
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.eagle3_published import read_aux_layers, read_head
from serving.models.draft.sibling.finding import (
    can_self_draft,
    known_sibling,
    open_sibling,
    try_sibling,
)
from serving.models.external.checkpoint import ExternalCheckpoint, open_external
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.hub import NotOnDiskError, use_cache
from serving.models.loader.loading import UnsupportedModelError, open_checkpoint, open_tokenizer
from serving.models.loader.lora import LoraAdapter, base_of, open_lora
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.context import Corpus
from serving.tokenizer.tokenizer import Tokenizer
from training.recipes.eagle3_folder import find_head

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenedModel:
    """A model whose files are on disk, and have been checked against the config."""

    drafter_spec: DrafterSpec  # for the engine and the trainer
    served: ServedModel  # for the HTTP server
    corpora: Sequence[Corpus]  # `draft.corpus`, tokenized

    @property
    def checkpoint(self) -> Checkpoint:
        return self.drafter_spec.target


def open_model(config: Config, *, only_learns: bool = False, fetch: bool = True) -> OpenedModel:
    """Fetch the model if need be, and refuse a config that it cannot serve.

    If the command `only_learns`, the model may be one that the engine cannot run.
    Without `fetch`, a model that is not on disk raises NotOnDiskError.
    """
    if config.download_dir:
        use_cache(config.download_dir)
    if config.features != "auto" and not only_learns:
        raise UserError("features is for learn, drafters and a tap: a server runs the model itself")
    base = base_of(config.model)
    open_target = partial(_open_target, config, base or config.model, only_learns=only_learns)
    try:
        checkpoint, fetched = open_target(fetch=False), False
    except NotOnDiskError:
        if not fetch:
            raise
        checkpoint, fetched = open_target(fetch=True), True
    checkpoint = checkpoint.with_precision(config.weights).for_context(config.engine.context)
    names = config.api.names or (config.model,)
    loras = _open_loras(config, checkpoint, names, model_is_adapter=base is not None)
    checkpoint = replace(checkpoint, loras=tuple(dict.fromkeys(loras.values())))
    spec = checkpoint.spec
    tokenizer = (
        open_tokenizer(config.tokenizer) if config.tokenizer else checkpoint.load_tokenizer()
    )
    shard_heads(spec.heads, spec.kv_heads, config.tensor_parallel)  # raises if they cannot be split
    if config.engine.context and config.engine.context > spec.context:
        raise UserError(f"engine.context is more than the model's own {spec.context} tokens")
    eos = checkpoint.end_tokens(tokenizer.eos)
    served = ServedModel(
        root=config.model,
        names=names,
        tokenizer=tokenizer,
        chat_template=chat_template(config, tokenizer),
        grammars=GrammarCompiler(tokenizer.serialise(), spec.vocab_size, sorted(eos)),
        vocab_size=spec.vocab_size,
        context=spec.context,
        eos=eos,
        loras={name: lora.fingerprint for name, lora in loras.items()},
        sampling_defaults=sampling_defaults(config.api, checkpoint),
    )
    corpora = [read_corpus(name, tokenizer) for name in config.draft.corpus]
    for corpus in corpora:  # a tokenizer may have more tokens than its model
        corpus[corpus >= spec.vocab_size] = SEPARATOR
    drafter_spec = drafter_spec_for(config, checkpoint, tokenizer, fetch_sibling=fetched)
    return OpenedModel(drafter_spec, served, corpora)


def _open_target(config: Config, name: str, *, only_learns: bool, fetch: bool) -> Checkpoint:
    overrides = json_object("hf_overrides", config.hf_overrides)
    reason = ""
    if config.features == "auto":
        try:
            return open_checkpoint(name, config.revision, fetch=fetch, overrides=overrides)
        except UnsupportedModelError as error:
            if not only_learns:
                raise
            reason = str(error).partition("; use ")[0]
    if config.weights != "checkpoint" or config.tensor_parallel > 1 or config.loras:
        raise UserError("weights, tensor_parallel and loras need a model that the engine runs")
    checkpoint = open_external(name, config.revision, overrides, fetch=fetch)
    if reason:
        log.info("transformers will compute the features. In the engine, %s", reason)
    return checkpoint


def drafter_spec_for(
    config: Config, target: Checkpoint, tokenizer: Tokenizer, *, fetch_sibling: bool = False
) -> DrafterSpec:
    """Describe the drafter that the config asks for, and fetch any model that it starts from.

    A sibling that the config does not name is fetched only with `fetch_sibling`.
    """
    if config.draft.model:
        small = open_checkpoint(config.draft.model, drafter=True)
        tokenizers = tokenizer.serialise(), small.load_tokenizer().serialise()
        return DrafterSpec(target, small, tokenizers)
    if config.train.start:
        folder = find_head(config.train.start)
        target = target.with_aux_layers(read_aux_layers(folder, target.spec))
        drafter_spec = DrafterSpec(target, start=folder)
        read_head(drafter_spec)  # raises if it does not fit the target
        log.info("The drafter starts from the head %s", config.train.start)
        return drafter_spec
    is_open = config.can_use_sibling and config.draft.sibling in ("auto", "none")
    if config.draft.head == "mtp" or (is_open and config.draft.mtp and target.spec.has_mtp):
        if not target.spec.has_mtp:
            raise UserError("draft.head=mtp needs a model that comes with an MTP head")
        log.info("The drafter starts from the model's own MTP head")
        return DrafterSpec(target, head="mtp")
    sibling = _sibling(config, target, tokenizer, fetch_sibling)
    self_drafts = (
        config.draft.self_draft
        and config.can_use_sibling
        and not isinstance(target, ExternalCheckpoint)
        and can_self_draft(target, sibling, int8=config.weights == "int8")
    )
    if sibling:
        tokenizers = (tokenizer.serialise(),) * 2
        return DrafterSpec(target, tokenizers=tokenizers, sibling=sibling, self_drafts=self_drafts)
    return DrafterSpec(target, head=config.draft.head, self_drafts=self_drafts)


def _sibling(
    config: Config, target: Checkpoint, tokenizer: Tokenizer, fetch: bool
) -> Checkpoint | None:
    name: str | None = config.draft.sibling
    if name == "none" or not config.can_use_sibling:
        return None
    sibling = None
    if name != "auto":
        sibling = open_sibling(config.draft.sibling, tokenizer)
    elif isinstance(target, ExternalCheckpoint):
        return None
    elif name := known_sibling(target, int8=config.weights == "int8"):
        sibling = try_sibling(name, tokenizer, fetch=fetch)
    if sibling:
        log.info("The drafter starts from the sibling %s, at 5 bits", name)
    return sibling


def _open_loras(
    config: Config, target: Checkpoint, names: Sequence[str], *, model_is_adapter: bool
) -> dict[str, LoraAdapter]:
    """Open the LoRA adapters, by the names under which they are served."""
    loras = dict.fromkeys(names, open_lora(config.model, target.spec)) if model_is_adapter else {}
    for module in config.loras:
        name, _, folder = module.partition("=")
        if not (name and folder):
            raise UserError(f"loras: {module!r} is not NAME=DIR")
        if name in (config.model, *names, *loras):
            raise UserError(f"loras: the name {name!r} is taken")
        loras[name] = open_lora(folder, target.spec)
    return loras


def chat_template(config: Config, tokenizer: Tokenizer) -> ChatTemplate:
    template = config.api.chat_template
    if template and "{" not in template:  # it names a file
        template = read_text(Path(template), "api.chat_template")
    return ChatTemplate(
        tokenizer,
        template,
        config.api.tool_format,
        config.api.reasoning_parser,
        json_object("api.chat_template_kwargs", config.api.chat_template_kwargs),
    )
