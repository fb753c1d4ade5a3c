"""The drafter that learns: what it is made for, and the checked form in which versions travel."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from conf.registry import DRAFTER_KINDS, DrafterKind
from serving.models.draft import eagle3, topic_router
from serving.models.draft.vocab_mapper import VocabMapper
from serving.models.loader.checkpoint import Checkpoint

FORMAT = 1
INTEGER_TENSORS = ("d2t", topic_router.ADAPTERS)


class BadDrafterError(ValueError):
    pass


@dataclass(frozen=True)
class DrafterWeights:
    weights: bytes  # safetensors
    target: str  # the fingerprint of its blueprint
    version: int | None = None
    format: int = FORMAT

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], target: str) -> "DrafterWeights":
        return cls(save({name: tensor.contiguous() for name, tensor in tensors.items()}), target)


@dataclass(frozen=True)
class DrafterSpec:
    """A head for the target, unless there is a small model."""

    target: Checkpoint
    small: Checkpoint | None = None
    tokenizers: tuple[str, str] = "", ""  # the target's and the small model's, serialised
    start: Path | None = None  # of a head made elsewhere, to put to the gate
    head: str = "eagle3"  # or one of LIGHT_HEADS

    @property
    def kind(self) -> DrafterKind:
        return DRAFTER_KINDS["draft_model"] if self.small else self.head_kind

    @property
    def head_kind(self) -> DrafterKind:
        return DRAFTER_KINDS["eagle3" if self.head == "eagle3" else "light_head"]

    @property
    def fingerprint(self) -> str:
        kind = self.small.fingerprint if self.small else self.head
        return self.target.fingerprint + f"-{kind}" * (kind != "eagle3")

    @cached_property
    def vocab_mapper(self) -> VocabMapper:
        assert self.small is not None
        return VocabMapper(self.target, self.small, self.tokenizers)

    def open(self, drafter: DrafterWeights) -> dict[str, Tensor]:
        """All the weights, checked, or BadDrafterError."""
        if drafter.format != FORMAT:
            raise BadDrafterError(
                f"it has format {drafter.format}, and this draftloop reads {FORMAT}"
            )
        if drafter.target != self.fingerprint:
            raise BadDrafterError(
                f"it was trained for model {drafter.target}, not {self.fingerprint}"
            )
        try:
            tensors = load(drafter.weights)
        except SafetensorError as error:
            raise BadDrafterError(f"its file is damaged: {error}") from None
        self.check(tensors)
        return tensors

    def check(self, tensors: Mapping[str, Tensor]) -> None:
        shapes = resolve_name(self.kind.shapes)(
            (self.small or self.target).spec, self.head, tensors
        )
        if odd := sorted(shapes.keys() ^ tensors.keys()):
            raise BadDrafterError(f"{odd[0]} is {'missing' if odd[0] in shapes else 'unknown'}")
        for name, tensor in tensors.items():
            if tensor.shape != shapes[name]:
                raise BadDrafterError(f"{name} has shape {tuple(tensor.shape)}, not {shapes[name]}")
            if tensor.is_floating_point() == (name in INTEGER_TENSORS):
                raise BadDrafterError(f"{name} has the wrong type")
            if not tensor.isfinite().all():
                raise BadDrafterError(f"{name} is not finite")
        if not self.small and not _within(eagle3.token_ids(tensors), self.target.spec.vocab_size):
            raise BadDrafterError("its vocabulary reaches outside the target's")
        if (chosen := tensors.get(topic_router.ADAPTERS)) is not None and not _within(
            chosen, len(chosen) + 1
        ):
            raise BadDrafterError("a topic names an adapter that it lacks")


def _within(numbers: Tensor, limit: int) -> bool:
    return bool(numbers.min() >= 0 and numbers.max() < limit)
