"""Opens the model, its tokenizer and its drafter, without loading any weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conf.documents import read_text
from conf.errors import UserError
from conf.schema import Config
from pipeline.traffic.corpus import read_corpus
from serving.api.chat.template import ChatTemplate
from serving.api.served_model import ServedModel
from serving.distributed.sharding import shard_heads
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.loading import open_checkpoint
from serving.sampling.grammar import GrammarCompiler
from serving.spec_decode.context import Corpus
from serving.tokenizer.tokenizer import Tokenizer
from training.recipes.eagle3_folder import find_head, read_head


@dataclass(frozen=True)
class OpenedModel:
    drafter_spec: DrafterSpec
    served: ServedModel
    corpora: Sequence[Corpus]

    @property
    def checkpoint(self) -> Checkpoint:
        return self.drafter_spec.target


def open_model(config: Config) -> OpenedModel:
    checkpoint = open_checkpoint(config.model, config.revision)
    spec, vocabulary = checkpoint.spec, Tokenizer(checkpoint.folder)
    shard_heads(spec.heads, spec.kv_heads, config.tensor_parallel)
    eos = checkpoint.end_tokens(vocabulary.eos)
    if (config.engine.context or 0) > spec.context:
        raise UserError(f"engine.context is more than the model's own {spec.context} tokens")
    template = config.api.chat_template
    if template and "{" not in template:
        template = read_text(Path(template), "api.chat_template")
    served = ServedModel(
        config.model,
        config.api.names or (config.model,),
        vocabulary,
        ChatTemplate(vocabulary, template, config.api.tool_format),
        GrammarCompiler(vocabulary.serialise(), spec.vocab_size, sorted(eos)),
        spec.vocab_size,
        spec.context,
        eos,
    )
    corpora = [read_corpus(name, vocabulary) for name in config.draft.corpus]
    for corpus in corpora:  # a tokenizer may have more tokens than its model
        corpus[corpus >= spec.vocab_size] = -1
    return OpenedModel(drafter_spec_for(config, checkpoint, vocabulary), served, corpora)


def drafter_spec_for(config: Config, target: Checkpoint, vocabulary: Tokenizer) -> DrafterSpec:
    if config.draft.model:
        small = open_checkpoint(config.draft.model, drafter=True)
        return DrafterSpec(
            target, small, (vocabulary.serialise(), Tokenizer(small.folder).serialise())
        )
    if config.train.start:
        drafter_spec = DrafterSpec(target, start=find_head(config.train.start))
        read_head(drafter_spec)
        return drafter_spec
    return DrafterSpec(target, head=config.draft.head)
