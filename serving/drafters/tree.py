"""Release 0.1's path to the draft tree."""

from serving.core.tree import Draws, Node, Tree

__all__ = ["Draws", "Node", "Tree"]
