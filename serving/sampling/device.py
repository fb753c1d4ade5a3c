"""Samples every row of a pass on the GPU, and brings the results over in one wait."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from serving.core.noise import seed_key
from serving.core.outputs import Logprobs
from serving.core.tree import Node, Tree
from serving.ops.cuda.backend import CudaBackend
from serving.ops.cuda.noise import perturb
from serving.ops.cuda.transfer import Download
from serving.sampling.base import TOP_TOKENS, PendingSample
from serving.sampling.grammar import GrammarError
from serving.sampling.penalties import has_penalties, penalties_after

# Probabilities are summed as multiples of 1 / FIXED_POINT_ONE, since the order of torch's float
# sums depends on the batch's shape.
FIXED_POINT_ONE = 2.0**40
NOT_FINITE = -1  # in place of the token of a row whose logits are not finite
NEGLIGIBLE_LOGPROB = -12


@dataclass(frozen=True)
class TopLogprobs:
    """Each row's likeliest tokens and their log-probabilities, and that of its sampled token."""

    ids: Download
    logprobs: Download
    sampled: Download


@dataclass(frozen=True)
class DeviceSamplerOutput:
    """One tree's view of the results for a whole pass."""

    first_row: int
    alternatives: int
    tokens: Download
    top: TopLogprobs | None  # computed only if something will read it

    def token(self, row: int) -> int:
        token = int(self.tokens.array[self.first_row + row])
        if token == NOT_FINITE:
            raise FloatingPointError("the model's logits are not finite")
        return token

    def logprobs(self, row: int, token: int) -> Logprobs:
        assert self.top
        chosen = float(self.top.sampled.array[self.first_row + row])
        return Logprobs(chosen, self._top(row, self.alternatives))

    def likeliest(self, row: int) -> dict[int, float]:
        return {
            token: float(np.exp(logprob))
            for token, logprob in self._top(row, TOP_TOKENS)
            if logprob > NEGLIGIBLE_LOGPROB
        }

    def _top(self, row: int, count: int) -> list[tuple[int, float]]:
        assert self.top
        ids = self.top.ids.array[self.first_row + row, :count].tolist()
        logprobs = self.top.logprobs.array[self.first_row + row, :count].tolist()
        return sorted(zip(ids, logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))


class DeviceSampler:
    """Samples by the rules of host.py, but for every row, even if verification never reaches it."""

    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend

    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        nodes = [node for tree in trees for node in tree.rows]
        scores = self._apply_penalties(self._apply_grammars(logits, trees), nodes)
        max_scores = scores.amax(1, keepdim=True)
        if any(tree.seq.sampling.temperature for tree in trees):
            scores = self._truncate_and_perturb(scores - max_scores, nodes)
        sampled = scores.argmax(1)
        is_finite = max_scores[:, 0].isfinite()
        tokens = self._backend.download(torch.where(is_finite, sampled, NOT_FINITE))
        top = self._top_logprobs(logits, sampled, trees)

        outputs = []
        first_row = 0
        for tree in trees:
            alternatives = tree.seq.sampling.logprobs or 0
            outputs.append(DeviceSamplerOutput(first_row, alternatives, tokens, top))
            first_row += len(tree.rows)

        def wait() -> list[DeviceSamplerOutput]:
            self._backend.synchronise()
            return outputs

        return PendingSample(wait, device_tokens=sampled)

    def _apply_grammars(self, logits: Tensor, trees: Sequence[Tree]) -> Tensor:
        """Mask each row for its own branch. A grammar that fails affects only its own sequence."""
        masks = {}
        rows = [(tree, node) for tree in trees for node in tree.rows]
        for row, (tree, node) in enumerate(rows):
            if node.seq.grammar is None:
                continue
            try:
                masks[row] = node.seq.grammar.mask(node.seq.tokens, node.branch)
            except GrammarError as error:
                if node is tree.root:
                    node.seq.refuse(error)
                else:
                    tree.reject_all()
        if not masks:
            return logits
        indices = self._backend.upload(list(masks))
        banned = self._backend.send(torch.from_numpy(~np.stack(list(masks.values()))))
        return logits.index_copy(0, indices, logits[indices].masked_fill(banned, -torch.inf))

    def _apply_penalties(self, logits: Tensor, nodes: Sequence[Node]) -> Tensor:
        flat_indices = []
        values = []
        for row, node in enumerate(nodes):
            seq = node.seq
            if has_penalties(seq.sampling, seq.generated + node.depth):
                own = penalties_after(seq.sampling, node.text(), seq.prompt_length)
                flat_indices.append(row * logits.shape[1] + own.ids)
                values.append([own.bias, own.repetition, own.frequency_and_presence])
        if not values:
            return logits
        send = self._backend.send
        indices = send(torch.from_numpy(np.concatenate(flat_indices)))
        bias, repetition, frequency_and_presence = send(torch.from_numpy(np.concatenate(values, 1)))
        biased = logits.take(indices) + bias
        scaled = torch.where(biased > 0, biased / repetition, biased * repetition)
        penalised = (scaled - frequency_and_presence).float()
        return logits.flatten().scatter(0, indices, penalised).view_as(logits)

    def _truncate_and_perturb(self, scores: Tensor, nodes: Sequence[Node]) -> Tensor:
        """Make each row's argmax a sample. Each row's highest score must be 0."""
        backend = self._backend
        temperature = backend.send(torch.tensor([node.seq.sampling.temperature for node in nodes]))
        seeds = backend.upload([seed_key(node.seq.sampling.seed) for node in nodes])
        positions = backend.upload([node.next_position for node in nodes])
        return perturb(self._truncate(scores, temperature, nodes), seeds, positions, temperature)

    def _truncate(self, scores: Tensor, temperature: Tensor, nodes: Sequence[Node]) -> Tensor:
        """Apply top-k, top-p and min-p."""
        vocab_size = scores.shape[1]
        params = [node.seq.sampling for node in nodes]
        needs_sort = any(0 < each.top_k < vocab_size or each.top_p < 1 for each in params)
        if not needs_sort and not any(each.min_p for each in params):
            return scores
        limits = [
            (min(each.top_k or vocab_size, vocab_size), each.top_p, each.min_p) for each in params
        ]
        columns = self._backend.send(torch.tensor(limits, dtype=torch.float64))
        top_k, top_p, min_p = columns.split(1, 1)
        temperature = temperature[:, None].clamp_min(1e-30)
        threshold = (min_p.log() * temperature).float()
        if needs_sort:
            ranked = scores.sort(1, descending=True).values
            top_k_threshold = ranked.gather(1, top_k.long() - 1)
            weights = _fixed_point_exp(ranked / temperature)
            cumulative = weights.masked_fill(ranked < top_k_threshold, 0).cumsum(1)
            last_kept = (cumulative < top_p * cumulative[:, -1:]).sum(1, keepdim=True)
            top_p_threshold = ranked.gather(1, last_kept.clamp_max(vocab_size - 1))
            threshold = threshold.maximum(torch.where(top_p < 1, top_p_threshold, top_k_threshold))
        return scores.masked_fill(scores < threshold, -torch.inf)

    def _top_logprobs(
        self, logits: Tensor, sampled: Tensor, trees: Sequence[Tree]
    ) -> TopLogprobs | None:
        """Compute as many top log-probabilities as any client or proposer may read."""
        counts = []
        for tree in trees:
            if tree.seq.sampling.logprobs is not None:
                counts.append(tree.seq.sampling.logprobs)
            if tree.seq.request.learn or len(tree.rows) > 1:
                counts.append(TOP_TOKENS)
        if not counts:
            return None
        scores = logits - logits.amax(1, keepdim=True)
        log_sum = (_fixed_point_exp(scores).sum(1, keepdim=True).double() / FIXED_POINT_ONE).log()
        top_scores, ids = scores.topk(min(max(counts), scores.shape[1]))
        sampled_logprobs = (scores.gather(1, sampled[:, None]) - log_sum)[:, 0]
        download = self._backend.download
        return TopLogprobs(
            download(ids), download(top_scores - log_sum), download(sampled_logprobs)
        )


def _fixed_point_exp(scores: Tensor) -> Tensor:
    return (scores.exp() * FIXED_POINT_ONE).long()
