"""Three published ways to copy from the request itself."""

from collections import Counter, defaultdict

import numpy as np

from serving.core.sequence import Job
from serving.spec_decode.baselines.retrieval.retriever import Continuations, Retriever
from serving.spec_decode.baselines.retrieval.suffix_array import SuffixArray
from serving.spec_decode.baselines.retrieval.suffix_automaton import Automaton
from serving.spec_decode.context import Kit


class PromptLookup(Retriever):
    """What followed the earliest occurrence of the last three tokens, or else two, or one."""

    name = "lookup"

    def continuations(self, job: Job) -> Continuations:
        text = np.array(job.tokens)
        for size in range(min(3, len(text) - 1), 0, -1):
            windows = np.lib.stride_tricks.sliding_window_view(text[:-1], size)
            for start in np.flatnonzero((windows == text[-size:]).all(1))[:1]:
                return [(job.tokens[start + size :][: self.kit.config.depth], 1)]
        return []


class Ngrams(Retriever):
    """ANPD: each token is the commonest after the longest context that the request has had."""

    name = "ngram"
    ORDERS = (4, 3, 2, 1)

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        self._counts: dict[Job, tuple[defaultdict[tuple[int, ...], Counter[int]], int]] = {}

    def continuations(self, job: Job) -> Continuations:
        counts, read = self._counts.get(job) or (defaultdict(Counter), 1)
        for at in range(read, len(job.tokens)):
            for order in (order for order in self.ORDERS if order <= at):
                counts[tuple(job.tokens[at - order : at])][job.tokens[at]] += 1
        self._counts[job] = counts, len(job.tokens)
        start = len(text := job.tokens[-self.ORDERS[0] :])
        for _ in range(self.kit.config.depth):
            known = (counts[key] for n in self.ORDERS if (key := tuple(text[-n:])) in counts)
            if not (following := next(known, None)):
                break
            text.append(following.most_common(1)[0][0])
        return [(text[start:], 1)]

    def release(self, job: Job) -> None:
        super().release(job)
        self._counts.pop(job, None)


class LongestMatch(Retriever):
    """SAM-Decoding: what followed the longest match, in the request or in any corpus."""

    name = "automaton"
    LEAST, CORPUS_HANDICAP = 5, 5  # tokens of a match

    def __init__(self, kit: Kit) -> None:
        super().__init__(kit)
        self._corpora = list(map(SuffixArray, kit.corpora))
        self._automata: defaultdict[Job, Automaton] = defaultdict(Automaton)

    def continuations(self, job: Job) -> Continuations:
        automaton, depth = self._automata[job], self.kit.config.depth
        for token in job.tokens[len(automaton) :]:
            automaton.append(token)
        length, end = automaton.match()
        found = [(length, job.tokens[end : end + depth])]
        for corpus in self._corpora:
            length, following = corpus.match(job.tokens, 1, depth)
            found += [(length - self.CORPUS_HANDICAP, tokens) for tokens in following]
        length, tokens = max(found, key=lambda each: each[0])
        return [(tokens, 1)] if length >= self.LEAST else []

    def release(self, job: Job) -> None:
        super().release(job)
        self._automata.pop(job, None)
