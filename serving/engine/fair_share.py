"""Orders the clients' sequences fairly: among tenants by their use, and within one by deadline."""

from collections import Counter
from collections.abc import Iterable, Mapping

from serving.core.sequence import SequenceState
from serving.kv_cache.sizing import EngineLimits

DECODE_PASSES_PER_CHUNK = 4  # passes of decoding that count as much as one chunk of a prompt
PATIENCE = 4  # later requests may pass a long prompt for this many times its own length
PRIORITY_TOKENS = 4096  # by which one step of a request's `priority` moves its deadline
MAX_PRIORITY = 100


class FairShare:
    """Measures service in prompt tokens, as the Virtual Token Counter does (Sheng et al., 2024).

    A tenant that was idle starts level with the least served one, so idleness earns no credit.
    Deadlines are on a clock of tokens served, so that in the end every request comes first.
    """

    def __init__(self, limits: EngineLimits) -> None:
        self._limits = limits
        self._clock = 0
        self._served: dict[str, float] = {}  # by each tenant that has a sequence
        self._open: Counter[str] = Counter()
        self._deadlines: dict[SequenceState, int] = {}

    @property
    def num_tenants(self) -> int:
        return len(self._served)

    def add(self, seq: SequenceState) -> None:
        request = seq.request
        self._served.setdefault(request.tenant, min(self._served.values(), default=0))
        self._open[request.tenant] += 1
        # Prompts that fit in one pass keep their order of arrival.
        length = seq.prompt_length - seq.prompt_length % self._limits.max_batch_tokens
        priority = max(-MAX_PRIORITY, min(request.priority, MAX_PRIORITY))
        self._deadlines[seq] = self._clock + PATIENCE * length + PRIORITY_TOKENS * priority

    def remove(self, seq: SequenceState) -> None:
        tenant = seq.request.tenant
        del self._deadlines[seq]
        self._open[tenant] -= 1
        if not self._open[tenant]:
            del self._open[tenant], self._served[tenant]

    def deadline(self, seq: SequenceState) -> int:
        return self._deadlines[seq]

    def is_overdue(self, seq: SequenceState) -> bool:
        """Whether a sequence has waited past its deadline for a whole cache's worth of tokens."""
        return self._clock > self._deadlines[seq] + self._limits.cache_tokens

    def in_order(self, seqs: Iterable[SequenceState]) -> list[SequenceState]:
        return sorted(seqs, key=lambda seq: (self._served[seq.request.tenant], self.deadline(seq)))

    def too_far_ahead(self, decoding: Iterable[SequenceState]) -> set[str]:
        """Return the tenants whose prompts must wait, so as not to slow another's reply further."""
        least = min((self._served[seq.request.tenant] for seq in decoding), default=None)
        if least is None:
            return set()
        lead = self._limits.prefill_chunk
        return {tenant for tenant, served in self._served.items() if served > least + lead}

    def charge(self, decoding: list[SequenceState], chunks: Mapping[SequenceState, int]) -> None:
        """Count a pass. A tenant's replies share it, so they are charged together."""
        self._clock += len(decoding) + sum(chunks.values())
        for tenant in {seq.request.tenant for seq in decoding}:
            self._served[tenant] += self._limits.prefill_chunk / DECODE_PASSES_PER_CHUNK
        for seq, count in chunks.items():
            self._served[seq.request.tenant] += count
