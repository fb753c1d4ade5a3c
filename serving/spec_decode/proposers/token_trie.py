"""Turns a draft model's chain of pieces into a trie of the target's tokens.

However the pieces are mapped, the result is only a proposal, which the verifier matches. So the
probabilities need not be those of the proposed tokens, as rejection sampling would require.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from serving.core.noise import SamplingNoise
from serving.models.draft.vocab_mapper import VocabMapper
from serving.sampling.host import likeliest
from serving.spec_decode.proposer import MAX_CHILDREN, MIN_PROB
from serving.spec_decode.proposers.top_tokens import NEGLIGIBLE

CANDIDATE_PIECES = 16  # the likeliest, among which the sampling noise chooses
CONTINUATION_PROB = 0.95  # of a token that only goes on spelling a piece

PieceProbs = dict[int, float]  # one depth of a chain; the piece that the chain follows comes first
TokenTrie = dict[tuple[int, ...], dict[int, float]]  # a branch of tokens -> what may follow it


def candidate_pieces(logits: Tensor) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Return each row's likeliest pieces in order, and their probabilities, padded with zeros."""
    count = min(CANDIDATE_PIECES, logits.shape[1])
    if not logits.is_cpu:
        top = logits.softmax(1).nan_to_num_(0).topk(count)
        return top.indices.cpu().numpy(), top.values.cpu().numpy()
    pieces = np.zeros((len(logits), count), np.int64)
    probs = np.zeros((len(logits), count), np.float32)
    for row, scores in enumerate(logits.numpy()):
        found = likeliest(scores, NEGLIGIBLE, count)
        pieces[row, : len(found)] = list(reversed(found))
        probs[row, : len(found)] = list(reversed(found.values()))
    return pieces, probs


def top_pieces(
    pieces: NDArray[np.int64],
    probs: NDArray[np.float32],
    vocab_mapper: VocabMapper,
    noise: SamplingNoise,
) -> PieceProbs:
    """Keep the first few of these sorted pieces, after any sampling noise has reordered them."""
    order = np.arange(len(pieces))
    if noise.temperature:
        order = np.argsort(-noise.perturb(np.log(probs + 1e-30), vocab_mapper.direct[pieces]))
    kept = {int(pieces[i]): float(probs[i]) for i in order[:MAX_CHILDREN] if probs[i]}
    return kept or {0: 0.0}  # the logits were not finite


def followed_piece(step: PieceProbs) -> int:
    """Return the piece that a chain goes on from."""
    return next(iter(step))


def trie_from_pieces(
    steps: Sequence[PieceProbs], vocab_mapper: VocabMapper, ngrams: Mapping[tuple[int, ...], int]
) -> TokenTrie:
    """Map each piece to its own token (TLI), or a run of pieces to one longer token (OmniDraft).

    `ngrams` lists such runs. A longer token takes its probability from the shorter one that it
    extends.
    """
    chain = [followed_piece(step) for step in steps]
    trie: TokenTrie = {}
    branch: tuple[int, ...] = ()
    start = 0
    while start < len(chain):
        probs: defaultdict[int, float] = defaultdict(float)
        for piece, prob in steps[start].items():
            probs[vocab_mapper.tokens(piece)[0]] += prob

        # The longest run of the chain, from `start` to `end`, that spells one token.
        tokens = vocab_mapper.tokens(chain[start])
        end = start + 1
        run_prob = 1.0
        for depth in range(start + 1, len(chain)) if ngrams else ():
            run_prob *= steps[depth - 1][chain[depth - 1]]
            shorter = tokens[0]
            for piece, prob in steps[depth].items():
                longer = ngrams.get((*chain[start:depth], piece))
                if longer is None:
                    continue
                probs[longer] += run_prob * prob
                probs[shorter] -= run_prob * prob
                if piece == chain[depth]:
                    tokens = (longer,)
                    end = depth + 1

        trie[branch] = {token: prob for token, prob in probs.items() if prob > MIN_PROB}
        for index in range(1, len(tokens)):  # one piece may take several tokens
            trie[branch + tokens[:index]] = {tokens[index]: CONTINUATION_PROB}
        branch += tokens
        start = end
    return trie


def trie_from_text(steps: Sequence[PieceProbs], vocab_mapper: VocabMapper) -> TokenTrie:
    """Tokenize the chain's text again, with the target's tokenizer (SLEM).

    A token is as likely as the pieces that start within it.
    """
    chain = tuple(followed_piece(step) for step in steps)
    tokens = vocab_mapper.target.encode(vocab_mapper.small.decode(chain))
    offsets = [0, *accumulate(len(vocab_mapper.small.token_bytes[piece]) for piece in chain)]
    trie: TokenTrie = {(): {}}
    start = 0
    for index, token in enumerate(tokens):
        end = start + len(vocab_mapper.target.token_bytes[token])
        probs = [steps[i][piece] for i, piece in enumerate(chain) if start <= offsets[i] < end]
        trie[tokens[:index]] = {token: math.prod(probs) if probs else CONTINUATION_PROB}
        start = end
    return trie
