"""Counts of what the engine has generated, drafted and accepted."""

from collections import Counter

from serving.core.tree import Tree


class EngineStats:
    def __init__(self) -> None:
        # "prompt_tokens", "generated_tokens", and the totals of each request's `Acceptance`.
        self.counts: Counter[str] = Counter()
        self.drafted_by_source: Counter[str] = Counter()
        self.accepted_by_source: Counter[str] = Counter()
        self.accepted_by_position: Counter[int] = Counter()

    def record(self, tree: Tree, path: list[int], was_decoding: bool) -> None:
        """Count a verified tree, in the totals and in its sequence's own acceptance."""
        seq, counts = tree.seq, self.counts
        counts["generated_tokens"] += len(path)
        if seq.generated == 1:
            counts["prompt_tokens"] += seq.prompt_length
        if not was_decoding:
            return
        drafted, accepted = len(tree.tokens) - 1, len(path) - 1
        own = seq.acceptance
        own.passes += 1
        own.tokens += len(path)
        counts["passes"] += 1
        counts["tokens"] += len(path)
        if not drafted:
            return
        own.drafts += 1
        own.drafted += drafted
        own.accepted += accepted
        counts["drafts"] += 1
        counts["drafted"] += drafted
        counts["accepted"] += accepted
        for source in tree.sources[1:]:
            self.drafted_by_source[source] += 1
        for position, row in enumerate(path[1:]):
            source = tree.sources[row]
            self.accepted_by_position[position] += 1
            self.accepted_by_source[source] += 1
            own.by_source[source] = own.by_source.get(source, 0) + 1
