"""Verification by matching: the target samples as it always would, and drafts only save passes."""

from serving.core.tree import Tree
from serving.sampling.base import Readout


def verify(tree: Tree, readout: Readout) -> list[int]:
    """Extends the tree's job, and returns the rows whose logits were used, the root first."""
    job, path = tree.job, [0]
    while True:
        token = readout.token(path[-1])
        wanted = job.sampling.logprobs is not None
        job.extend(token, readout.logprobs(path[-1], token) if wanted else None)
        row = tree.child_row(path[-1], token)
        if row is None or job.finish:
            return path
        path.append(row)
