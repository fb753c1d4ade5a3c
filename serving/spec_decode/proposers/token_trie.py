"""Turns a small model's chain of pieces into the target's tokens.

However the pieces are mapped, the result is only a proposal, which the verifier matches. So the
chances need not be the true law of the proposed tokens, as p/q rejection would require.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from serving.core.noise import SamplingNoise
from serving.models.draft.vocab_mapper import VocabMapper
from serving.spec_decode.proposer import MAX_CHILDREN

CANDIDATE_PIECES = 16  # pieces whose noise is looked at
CONTINUATION_PROB = 0.95  # of a token that only goes on spelling a piece

PieceProbs = dict[int, float]  # pieces and their chances, with the one that the chain follows first
TokenTrie = dict[tuple[int, ...], dict[int, float]]  # a branch of tokens -> what may follow it


def top_pieces(
    pieces: NDArray[np.int64],
    probs: NDArray[np.float32],
    vocab_mapper: VocabMapper,
    noise: SamplingNoise,
) -> PieceProbs:
    """Take the likeliest pieces, which come first. Under sampling, the noise reorders them."""
    order = np.arange(len(pieces))
    if noise.temperature:
        order = np.argsort(-noise.perturb(np.log(probs + 1e-30), vocab_mapper.direct[pieces]))
    return {int(pieces[i]): float(probs[i]) for i in order[:MAX_CHILDREN]}


def trie_from_pieces(
    steps: Sequence[PieceProbs], vocab_mapper: VocabMapper, runs: Mapping[tuple[int, ...], int]
) -> TokenTrie:
    """Each piece becomes its own token (TLI), unless it starts one of the `runs` that spell a
    longer token (OmniDraft). That token takes its chance from the shorter one."""
    chain = [next(iter(step)) for step in steps]
    outline: TokenTrie = {}
    branch: tuple[int, ...] = ()
    start = 0
    while start < len(chain):
        probs: defaultdict[int, float] = defaultdict(float)
        for piece, prob in steps[start].items():
            probs[vocab_mapper.tokens(piece)[0]] += prob
        tokens, end, so_far = vocab_mapper.tokens(chain[start]), start + 1, 1.0
        for at in range(start + 1, len(chain) if runs else 0):
            so_far *= steps[at - 1][chain[at - 1]]
            shorter = tokens[0]
            for piece, prob in steps[at].items():
                if (longer := runs.get((*chain[start:at], piece))) is not None:
                    probs[longer] += so_far * prob
                    probs[shorter] -= so_far * prob
                    if piece == chain[at]:
                        tokens, end = (longer,), at + 1
        outline[branch] = {token: prob for token, prob in probs.items() if prob > 0.002}
        for spelled in range(1, len(tokens)):
            outline[branch + tokens[:spelled]] = {tokens[spelled]: CONTINUATION_PROB}
        branch, start = branch + tokens, end
    return outline


def trie_from_text(steps: Sequence[PieceProbs], vocab_mapper: VocabMapper) -> TokenTrie:
    """The chain's text, as the target's tokenizer splits it (SLEM). A token is as likely as the
    pieces that start in it."""
    chain = tuple(next(iter(step)) for step in steps)
    tokens = vocab_mapper.target.encode(vocab_mapper.small.decode(chain))
    starts = [0, *accumulate(len(vocab_mapper.small.token_bytes[piece]) for piece in chain)]
    outline: TokenTrie = {(): {}}
    start = 0
    for i, token in enumerate(tokens):
        end = start + len(vocab_mapper.target.token_bytes[token])
        own = [steps[at][piece] for at, piece in enumerate(chain) if start <= starts[at] < end]
        outline[tokens[:i]], start = {token: math.prod(own or [CONTINUATION_PROB])}, end
    return outline
