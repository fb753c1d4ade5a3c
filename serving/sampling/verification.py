"""Accepts draft tokens by matching: the target samples as it would without any draft.

So a draft only decides how many tokens one pass yields, and may be stale, merged or wrong.
"""

from serving.core.tree import Tree
from serving.sampling.base import SamplerOutput


def verify(tree: Tree, sampled: SamplerOutput) -> list[int]:
    """Sample at the root, move to the child with that token, and repeat until there is none.

    Every sampled token is appended to the sequence. Return the accepted path: the rows whose
    logits were used, the root first.
    """
    seq = tree.seq
    wants_logprobs = seq.sampling.logprobs is not None
    path = [0]
    while True:
        row = path[-1]
        token = sampled.token(row)
        seq.append_token(token, sampled.logprobs(row, token) if wants_logprobs else None)
        child = tree.child_row(row, token)
        if child is None or seq.finish:
            return path
        path.append(child)
