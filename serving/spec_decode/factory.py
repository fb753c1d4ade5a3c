"""Builds proposers and policies from their names in conf/registry.py."""

import logging
from functools import cache
from pkgutil import resolve_name

from conf.registry import NATIVE_TWINS, POLICIES, PROPOSERS
from serving.spec_decode.context import ProposerContext
from serving.spec_decode.policy import Policy
from serving.spec_decode.proposer import Proposer
from serving.spec_decode.proposers.eagle3_tree import Eagle3TreeProposer
from serving.spec_decode.proposers.suffix_index import TextIndex

log = logging.getLogger(__name__)

# Where the manual of release 0.1 tells people to list their own.
CATALOGUE = "serving.drafters.catalogue"


def build_proposer(name: str, ctx: ProposerContext) -> Proposer:
    if name in PROPOSERS:
        return resolve_name(_fastest(PROPOSERS[name]))(ctx)
    return resolve_name(f"{CATALOGUE}:SOURCES")[name](ctx)


def build_policy(name: str, ctx: ProposerContext) -> Policy:
    if name in POLICIES:
        return resolve_name(_fastest(POLICIES[name]))(ctx)
    return resolve_name(f"{CATALOGUE}:POLICIES")[name](ctx)


def build_head_proposer(ctx: ProposerContext) -> Proposer:
    """Build the proposer for the kind of head that `draft.head` names."""
    return resolve_name(ctx.drafter_spec.head_kind.proposer)(ctx)


def build_eagle3_proposer(ctx: ProposerContext) -> Proposer:
    if ctx.target.backend.name != "cuda" or ctx.config.policy != "merged":
        return Eagle3TreeProposer(ctx)
    from serving.spec_decode.proposers.eagle3_chain import Eagle3ChainProposer  # needs triton

    return Eagle3ChainProposer(ctx)


def suffix_index_class() -> type[TextIndex]:
    return resolve_name(_fastest(PROPOSERS["history"])).index_class


@cache
def has_native_drafting() -> bool:
    """Tell whether the C extension was built, and warn once if it was not."""
    try:
        resolve_name("serving.spec_decode.native._drafting:Forest")
    except ImportError:
        log.warning("Drafting in Python, which is slower: reinstall with a C compiler")
        return False
    return True


def _fastest(path: str) -> str:
    """Return the import path of a part's twin in C if it has one, and otherwise its own."""
    return NATIVE_TWINS[path] if path in NATIVE_TWINS and has_native_drafting() else path
