"""Describes the trained drafter, and checks each version of its weights before it is used."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from conf.registry import DRAFTER_KINDS, HEADS, DrafterKind
from serving.models.draft import eagle3, topic_router
from serving.models.draft.eagle3_config import CONFIG
from serving.models.draft.vocab_mapper import VocabMapper
from serving.models.loader.checkpoint import Checkpoint

FORMAT = 1
INTEGER_TENSORS = ("d2t", CONFIG, topic_router.ADAPTERS)
SIBLING = "sibling"


class BadDrafterError(ValueError):
    """A version is damaged, or was not made for this model."""


@dataclass(frozen=True)
class DrafterWeights:
    """One version, serialised, as it passes between the trainer, the registry and the engine."""

    weights: bytes  # safetensors
    target: str  # the fingerprint of its DrafterSpec
    version: int | None = None
    format: int = FORMAT
    pinned: bool = False  # by an operator, so it needs no trial

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], target: str) -> "DrafterWeights":
        return cls(save({name: tensor.contiguous() for name, tensor in tensors.items()}), target)


@dataclass(frozen=True)
class DrafterSpec:
    """What is trained for a target: a draft model if `small` is given, and otherwise a head.

    With a `sibling`, two kinds of drafter compete, and their versions share the head's registry.
    """

    target: Checkpoint
    small: Checkpoint | None = None
    tokenizers: tuple[str, str] = "", ""  # the target's and the small model's, serialised
    start: Path | None = None  # the folder of a head trained elsewhere, to start from
    head: str = "eagle3"  # or one of LIGHT_HEADS
    sibling: Checkpoint | None = None
    small_is_sibling: bool = False
    self_drafts: bool = False  # a 4-bit copy of the target drafts too, where it can

    @cached_property
    def kinds(self) -> tuple["DrafterSpec", ...]:
        """A spec for each kind of drafter. The first is the one that drafts before any version."""
        if self.sibling is None:
            return (self,)
        sibling = replace(self, small=self.sibling, sibling=None, small_is_sibling=True)
        return sibling, replace(self, sibling=None)

    def kind_of(self, fingerprint: str | None) -> "DrafterSpec":
        """Return the kind that has this fingerprint, or else the first."""
        return next((each for each in self.kinds if each.fingerprint == fingerprint), self.kinds[0])

    def lacks_sibling_of(self, fingerprint: str) -> bool:
        """Tell whether a fingerprint is that of a sibling of this target, but not of ours."""
        is_sibling = fingerprint.startswith(f"{self.target.fingerprint}-{SIBLING}-")
        return is_sibling and self.kind_of(fingerprint).fingerprint != fingerprint

    @property
    def name(self) -> str:
        """What the kind is called in the status and in a version's tags."""
        if self.small:
            return SIBLING if self.small_is_sibling else "model"
        return "head"

    @property
    def kind(self) -> DrafterKind:
        if self.small:
            return DRAFTER_KINDS[SIBLING if self.small_is_sibling else "draft_model"]
        return self.head_kind

    @property
    def head_kind(self) -> DrafterKind:
        # A head that was registered as release 0.1 described is a light head, and is not in HEADS.
        return DRAFTER_KINDS[HEADS.get(self.head, "light_head")]

    @property
    def fingerprint(self) -> str:
        """Identifies the target and the kind of drafter. Versions fit only their own."""
        return self.fingerprint_for(self.target.fingerprint)

    def fingerprint_for(self, target: str) -> str:
        """Identify this kind of drafter, for a target that has this fingerprint."""
        if self.small:
            infix = f"-{SIBLING}" if self.small_is_sibling else ""
            return f"{target}{infix}-{self.small.fingerprint}"
        target += self.target.spec.features_suffix
        return target if self.head == "eagle3" else f"{target}-{self.head}"

    @cached_property
    def vocab_mapper(self) -> VocabMapper:
        assert self.small is not None
        return VocabMapper(self.target, self.small, self.tokenizers)

    def open(self, drafter: DrafterWeights) -> dict[str, Tensor]:
        """Deserialise and check a version, or raise BadDrafterError."""
        if self.sibling:
            return self.kind_of(drafter.target).open(drafter)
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
        """Raise BadDrafterError unless these are the tensors of a version that can be served."""
        spec = (self.small or self.target).spec
        try:
            shapes = resolve_name(self.kind.shapes)(spec, self.head, tensors)
        except ValueError as error:
            raise BadDrafterError(error) from None
        if mismatched := sorted(shapes.keys() ^ tensors.keys()):
            name = mismatched[0]
            raise BadDrafterError(f"{name} is {'missing' if name in shapes else 'unknown'}")
        for name, tensor in tensors.items():
            if tensor.shape != shapes[name]:
                raise BadDrafterError(f"{name} has shape {tuple(tensor.shape)}, not {shapes[name]}")
            if tensor.is_floating_point() == (name in INTEGER_TENSORS):
                raise BadDrafterError(f"{name} has the wrong type")
            if not tensor.isfinite().all():
                raise BadDrafterError(f"{name} is not finite")
        if not self.small and not _within(eagle3.token_ids(tensors), self.target.spec.vocab_size):
            raise BadDrafterError("its vocabulary reaches outside the target's")
        adapters = tensors.get(topic_router.ADAPTERS)
        if adapters is not None and not _within(adapters, len(adapters) + 1):
            raise BadDrafterError("a topic names an adapter that it lacks")


def _within(numbers: Tensor, limit: int) -> bool:
    return bool(numbers.min() >= 0 and numbers.max() < limit)
