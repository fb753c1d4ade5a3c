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
        seq = tree.seq
        self.counts["generated_tokens"] += len(path)
        if seq.generated == 1:
            self.counts["prompt_tokens"] += seq.prompt_length
        if not was_decoding:
            return
        drafted, accepted = len(tree.rows) - 1, len(path) - 1
        drafts = 1 if drafted else 0
        self.counts.update(
            passes=1, tokens=len(path), drafts=drafts, drafted=drafted, accepted=accepted
        )
        own = seq.acceptance
        own.passes += 1
        own.tokens += len(path)
        own.drafts += drafts
        own.drafted += drafted
        own.accepted += accepted
        self.drafted_by_source.update(node.source for node in tree.rows[1:])
        self.accepted_by_position.update(range(accepted))
        for row in path[1:]:
            source = tree.rows[row].source
            self.accepted_by_source[source] += 1
            own.by_source[source] = own.by_source.get(source, 0) + 1
