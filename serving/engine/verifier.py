"""Verification by matching: the target samples as it always would, and drafts only save passes."""

from serving.drafters.tree import Tree
from serving.engine.sampler import Scores


def verify(tree: Tree, logits: Scores) -> list[int]:
    """Extends the tree's job, and returns the rows whose logits were used, the root first."""
    path = [0]
    while True:
        token = tree.job.extend(logits[path[-1]])
        row = tree.child_row(path[-1], token)
        if row is None or tree.job.finish:
            return path
        path.append(row)
