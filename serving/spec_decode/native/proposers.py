"""The suffix proposers and the token table, with their indexes and tables in C.

Tenants, generations, saving and erasing are those of the Python classes that they extend.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import cast

from serving.core.sequence import SequenceState
from serving.spec_decode.native import _drafting
from serving.spec_decode.proposer import Proposer
from serving.spec_decode.proposers.suffix import HistorySuffixProposer, RequestSuffixProposer
from serving.spec_decode.proposers.token_table import TokenTableProposer


class NativeProposer(Proposer):
    """A proposer that the native policy reads directly. Other policies call `propose`."""

    @abstractmethod
    def source(self, seq: SequenceState) -> _drafting.Source:
        """Return what this step's proposals for a sequence are looked up in."""


class NativeRequestProposer(RequestSuffixProposer, NativeProposer):
    index_class = _drafting.SuffixIndex

    def source(self, seq: SequenceState) -> _drafting.Source:
        return cast("_drafting.Source", (self._updated_index(seq),))


class NativeHistoryProposer(HistorySuffixProposer, NativeProposer):
    index_class = _drafting.SuffixIndex

    def source(self, seq: SequenceState) -> _drafting.Source:
        history = self._scopes.get(seq.request.scope)
        return cast("_drafting.Source", history.indexes if history else ())


class NativeTableProposer(TokenTableProposer, NativeProposer):
    table_class = _drafting.TokenTable

    def source(self, seq: SequenceState) -> _drafting.Source:
        return cast("_drafting.Source", self._scopes.get(seq.request.scope, ()))
