from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from serving.spec_decode.cost_model import StepPrice
from serving.spec_decode.proposer import OpenNode

class SuffixIndex:
    """As in proposers/suffix_index.py."""

    def __len__(self) -> int: ...
    def extend(self, tokens: Iterable[int], counted: bool = True) -> None: ...
    def tokens(self, start: int, end: int, /) -> list[int]: ...
    def matches(self, context: tuple[int, ...], /) -> list[tuple[int, dict[int, int]]]: ...

class TokenTable:
    """As in proposers/token_table.py."""

    def __init__(self, max_entries: int, /) -> None: ...
    def __len__(self) -> int: ...
    def add_tree(
        self,
        context: tuple[int, ...],
        tokens: list[int],
        parents: list[int],
        likeliest: list[dict[int, float]],
        /,
    ) -> None: ...
    def lookup(self, context: tuple[int, ...], /) -> tuple[dict[int, float], int]: ...
    def dump(self) -> tuple[bytes, bytes]: ...
    def load(self, keys: bytes, entries: bytes, /) -> None: ...

class Calibrator:
    """The weights of calibration.py's `ProposalCalibrator`."""

    def state(self) -> list[Any]: ...
    def set(
        self, answered: str, described: str, value: int, weight: float, squares: float, /
    ) -> None: ...

# Where one proposer looks for one sequence. An empty tuple is nowhere.
Source: TypeAlias = TokenTable | tuple[SuffixIndex, ...]
# A sequence's context; its tokens, those remaining and those computed; its temperature and its
# seed's key; and a source for each proposer.
Root: TypeAlias = tuple[tuple[int, ...], int, int, int, float, int, tuple[Source, ...]]

class Forest:
    """One step's draft trees. Trees, nodes and proposers are numbers, and node i is tree i's root.

    It asks the sources about each node that joins the frontier, which starts as the roots.
    """

    def __init__(
        self,
        calibrator: Calibrator,
        names: tuple[str, ...],  # the proposers', and then the grammar's
        roots: tuple[Root, ...],
        rows: int,
        floor: float,
        table_width: int,
        /,
    ) -> None: ...
    def frontier(self) -> list[int]:
        """List the nodes that the next `expand` gives children."""

    def offer(
        self, node: int, proposer: int, probs: Mapping[int, float], grade: int, votes: int = 1, /
    ) -> None:
        """Set one proposer's proposal after a node."""

    def withdraw(self, node: int, /) -> None:
        """Remove all the proposals after a node."""

    def confidence(self, node: int, proposers: int, /) -> float:
        """Return the highest calibrated probability after a node, by a bit mask of proposers."""

    def expand(self) -> None:
        """Grow every tree by one depth."""

    def finish(self) -> None:
        """Grow every tree to its end, from the sources alone."""

    def open_nodes(self, proposer: int, /) -> list[list[OpenNode]]:
        """List each tree's expanded nodes at which no answer of this proposer is remembered."""

    def remember(
        self,
        tree: int,
        branch: tuple[int, ...],
        proposer: int,
        probs: Mapping[int, float],
        grade: int,
        votes: int,
        /,
    ) -> None:
        """Keep a proposal, to be offered whenever this branch joins the frontier."""

    def remember_offers(self, proposer: int, /) -> None:
        """Keep all that a proposer has answered since the last start, as `remember` would."""

    def restart(self) -> None:
        """Cut every tree back to its root, to be grown again. Not after `lay_out`."""

    def cut(self, sure_tokens: int, price: StepPrice, /) -> None:
        """Shorten each tree's `best`, as policy.py's `cut` does."""

    def lay_out(self) -> list[tuple[list[int], list[int], list[str]]]:
        """Make each tree's `best` its rows. Return their tokens, parent rows and sources."""

    def observe(self, tree: int, emitted: list[int], /) -> None:
        """Teach the calibrator the tokens that followed a root."""

    def describe(self, node: int, /) -> tuple[int, int, float, str]:
        """Return a node's parent, token, weight and source."""

    def proposals(self, node: int, /) -> dict[str, tuple[dict[int, float], int, int]]:
        """Return the probabilities, grade and votes of each proposal after a node."""

    def best(self, tree: int, /) -> list[int]:
        """List a tree's likeliest nodes below the root, in order."""

    def rows(self, tree: int, /) -> list[int]:
        """List the nodes of a tree's rows after the first."""

    def nodes(self, tree: int, /) -> list[int]:
        """List all of a tree's nodes below the root, in the order in which they were added."""
