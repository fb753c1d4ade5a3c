"""Verification by matching: the target samples as it always would, and drafts only save passes."""

from serving.core.tree import Tree
from serving.sampling.base import SamplerOutput


def verify(tree: Tree, sampled: SamplerOutput) -> list[int]:
    """Extends the tree's job, and returns the rows whose logits were used, the root first."""
    seq, path = tree.seq, [0]
    while True:
        token = sampled.token(path[-1])
        wanted = seq.sampling.logprobs is not None
        seq.extend(token, sampled.logprobs(path[-1], token) if wanted else None)
        row = tree.child_row(path[-1], token)
        if row is None or seq.finish:
            return path
        path.append(row)
