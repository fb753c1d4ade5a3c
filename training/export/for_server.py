"""Chooses the best drafter for another server, and writes it with that server's arguments."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from conf.errors import UserError
from conf.schema import EngineConfig, TrainConfig
from datastore.records import Trace
from datastore.registry.model_registry import Registry, Version
from datastore.traces.store import TraceStore
from serving.models.draft.draft_model import FineTunedWeights
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.sibling.rounding import calibrate
from serving.models.target_head import TargetHead
from serving.ops.select import select_backend
from serving.tokenizer.tokenizer import Tokenizer
from training.data.example import Example
from training.data.feature_cache import FeatureCache
from training.data.replay_buffer import ReplayBuffer
from training.export import gguf_file
from training.export.folder import new_folder, open_version
from training.export.ngram_cache import NgramCache
from training.export.planning import Estimate, estimate_plans, replay_ngrams
from training.export.replayer import Contender, Replayer
from training.export.servers import DRAFTER_FILE, Server, arguments
from training.recipes.base import build_recipe

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Traffic:
    """The traces that an export may use."""

    held_out: list[Example]  # with their features, if a head is to be judged
    training: list[Trace]


@dataclass(frozen=True)
class Choice:
    estimates: list[Estimate]  # the chosen one first
    contender: Contender | None


def find_contenders(
    drafter_spec: DrafterSpec, registry: Registry, server: Server, named: Version | None
) -> list[Contender]:
    """Return the named version, or else the best of each kind that the server can run."""
    found = []
    reason = "no drafter has been trained yet"
    _, serving = registry.serving()
    served = registry.version(serving) if serving else None
    named_kind = drafter_spec.kind_of(named.tags.get("target")) if named else None
    for kind in [named_kind] if named_kind else drafter_spec.kinds:
        is_served = served and served.tags.get("target") == kind.fingerprint
        version = named or (served if is_served else registry.newest(kind.fingerprint))
        if version is None and kind.small is None:
            continue
        weights = open_version(drafter_spec, registry, version)[1] if version else {}
        if refusal := _why_not(server, kind, weights):
            reason = refusal
        else:
            found.append(Contender(kind, version, weights))
    if not found:
        raise UserError(f"there is nothing to export for {server.name}: {reason}")
    return found


def read_traffic(
    store: TraceStore,
    drafter_spec: DrafterSpec,
    hold_out: float,
    may_use: Callable[[Trace], bool],
    *,
    features: bool,
) -> Traffic:
    """Split the stored traces as the trainer does."""
    stored_features = FeatureCache(store.features, lambda requests: [None])
    replay = ReplayBuffer(TargetHead(drafter_spec.target), stored_features, hold_out)
    for trace in filter(may_use, store.all_traces()):
        replay.add(trace)
    training = [entry.trace for entry in replay.training]
    # Other servers draft greedily, as they do not know the noise that their samples will have.
    held_out = [
        replace(each, trace=replace(each.trace, temperature=0))
        for each in replay.held_out_examples(features=features)
    ]
    return Traffic(held_out, training)


def choose(
    server: Server,
    contenders: Sequence[Contender],
    traffic: Traffic,
    row_costs: Sequence[float],
    replayer: Replayer,
    *,
    with_corpus: bool,
) -> Choice:
    if not traffic.held_out:
        raise UserError(
            f"the home holds no held-out trace on which to judge a drafter for {server.name};"
            " learn from more requests, or export without format"
        )
    replays = replayer.replay(server, contenders, traffic.held_out)
    ngrams = replay_ngrams(traffic.held_out, _ngrams_of(traffic.training)) if with_corpus else None
    estimates = estimate_plans(server, row_costs, replays, ngrams)
    chosen = [each for each in contenders if each.kind.name == estimates[0].plan.kind]
    return Choice(estimates, chosen[0] if chosen else None)


def write_export(
    server: Server,
    choice: Choice,
    corpus: Sequence[Trace],
    tokenizer: Tokenizer,
    *,
    out: Path,
    read_at: Path,
    manifest: dict[str, Any],
) -> list[str]:
    """Fill the new folder `out`, and return the arguments that have the server read `read_at`."""
    best, contender = choice.estimates[0], choice.contender
    version = contender.version if contender else None
    manifest = manifest | {
        "server": server.name,
        "kind": best.plan.kind,
        "exported_version": version.number if version else None,
        "estimated_speed_up": round(best.speed_up, 3),
        "corpus_tenants": sorted({trace.tenant for trace in corpus}),
        "arguments": arguments(server, best.plan, read_at),
    }
    with new_folder(out, manifest, private=server.corpus_file if corpus else "") as folder:
        if contender:
            _write_drafter(server, contender, tokenizer, folder)
        if corpus and server.name == "llama.cpp":
            _ngrams_of(corpus).save(folder / server.corpus_file)
        elif corpus:
            replies = (tokenizer.decode(each.tokens[each.prompt_length :], True) for each in corpus)
            (folder / server.corpus_file).write_text("".join(f"{json.dumps(r)}\n" for r in replies))
    return manifest["arguments"]


def _why_not(server: Server, kind: DrafterSpec, weights: dict[str, Tensor]) -> str | None:
    if kind.small and not kind.small_is_sibling and (kind.vocab_mapper.direct < 0).any():
        return "it cannot draft with a model that has another vocabulary"
    if not kind.small and kind.head != "eagle3":
        return f"it cannot load a trained {kind.head} head; export without format"
    return gguf_file.why_not(kind, weights) if server.name == "llama.cpp" else None


def _ngrams_of(traces: Sequence[Trace]) -> NgramCache:
    cache = NgramCache()
    for trace in traces:
        cache.add(trace.tokens, trace.prompt_length, len(trace.tokens))
    return cache


def _write_drafter(
    server: Server, contender: Contender, tokenizer: Tokenizer, folder: Path
) -> None:
    kind, weights = contender.kind, contender.weights
    if server.name != "llama.cpp":
        build_recipe(kind, TrainConfig()).export(weights, folder, None)
    elif kind.small:
        backend = select_backend(EngineConfig(backend="cpu"), kind.small.spec.head_dim)
        merged, calibration = FineTunedWeights(kind.small, weights), calibrate(kind.small, backend)
        gguf_file.write_small_model(
            merged, calibration, kind.target, tokenizer, folder / DRAFTER_FILE
        )
    else:
        gguf_file.write_head(weights, kind.target, tokenizer, folder / DRAFTER_FILE)
