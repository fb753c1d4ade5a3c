"""Works out which tokens of a reply the suffix indexes would have drafted."""

import torch
from torch import Tensor

from conf.schema import DraftConfig
from datastore.records import Trace
from serving.core.tree import CONTEXT
from serving.spec_decode.factory import suffix_index_class
from serving.spec_decode.proposers.suffix import History, lookup
from training.data.example import count_positions


class IndexReplay:
    """Builds the engine's indexes again, trace by trace, so none is looked up in its own reply."""

    def __init__(self, config: DraftConfig, retention: float) -> None:
        self._config = config
        self._retention = retention
        self._index_class = suffix_index_class()
        self._scopes: dict[str, History] = {}

    def hits(self, trace: Trace) -> Tensor:
        """Tell for each of a trace's positions whether the indexes' first choice was right."""
        tokens = trace.tokens
        start = len(tokens) - count_positions(trace)
        own = self._index_class()
        indexes = [own] if "request" in self._config.sources else []
        if history := self._scopes.get(trace.scope):
            indexes += history.indexes
        own.extend(tokens[:start])
        hits = []
        for position in range(start, len(tokens)):
            proposal = lookup(indexes, tuple(tokens[max(position - CONTEXT, 0) : position]))
            hits.append(proposal is not None and next(iter(proposal.probs)) == tokens[position])
            own.extend(tokens[position : position + 1])
        return torch.tensor(hits, dtype=torch.bool)

    def add(self, trace: Trace) -> None:
        if "history" not in self._config.sources:
            return
        if trace.scope not in self._scopes:
            size = self._config.history_tokens
            self._scopes[trace.scope] = History(size, self._retention, self._index_class)
        reply = trace.tokens[trace.prompt_length :]
        self._scopes[trace.scope].add(trace.prompt[-CONTEXT // 2 :], reply, trace.finished)

    def expire(self, before: float) -> None:
        for history in self._scopes.values():
            history.expire(before)
