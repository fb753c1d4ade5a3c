"""Samples every row of a pass on the GPU, and brings the results over in one wait."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from serving.core.noise import seed_key
from serving.core.outputs import Logprobs
from serving.core.tree import Node, Tree
from serving.ops.cuda.backend import CudaBackend, Download
from serving.ops.cuda.noise import perturb
from serving.sampling.base import TOP_TOKENS, PendingSample
from serving.sampling.grammar import GrammarError
from serving.sampling.penalties import edits, has_edits

# Chances are summed as integers in this unit: torch orders a float sum by the batch's shape.
UNIT = 2.0**40


@dataclass(frozen=True)
class Ranking:
    """The best few tokens of each row, with their log-probabilities and that of the drawn one."""

    ids: Download
    logprobs: Download
    chosen: Download


@dataclass(frozen=True)
class DeviceSamplerOutput:
    first: int
    alternatives: int
    drawn: Download  # -1 where the logits were not finite
    ranking: Ranking | None

    def token(self, row: int) -> int:
        if (token := int(self.drawn.array[self.first + row])) < 0:
            raise FloatingPointError("the model's logits are not finite")
        return token

    def logprobs(self, row: int, token: int) -> Logprobs:
        assert self.ranking
        chosen = float(self.ranking.chosen.array[self.first + row])
        return Logprobs(chosen, self._top(row, self.alternatives))

    def likeliest(self, row: int) -> dict[int, float]:
        top = self._top(row, TOP_TOKENS)
        return {token: float(np.exp(logprob)) for token, logprob in top if logprob > -12}

    def _top(self, row: int, count: int) -> list[tuple[int, float]]:
        assert self.ranking
        ids, logprobs = (
            part.array[self.first + row, :count].tolist()
            for part in (self.ranking.ids, self.ranking.logprobs)
        )
        return sorted(zip(ids, logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))


class DeviceSampler:
    """The rules of serving/sampling/host.py, for rows that verification may never reach too."""

    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend

    def launch(self, trees: Sequence[Tree], logits: Tensor) -> PendingSample:
        backend, nodes = self._backend, [node for tree in trees for node in tree.rows]
        scores = self._edit(self._mask(logits, trees), nodes)
        peak = scores.amax(1, keepdim=True)
        if any(tree.seq.sampling.temperature for tree in trees):
            temperature = backend.send(
                torch.tensor([node.seq.sampling.temperature for node in nodes])
            )
            seeds = backend.upload([seed_key(node.seq.sampling.seed) for node in nodes])
            positions = backend.upload([node.next_position for node in nodes])
            scores = perturb(
                self._truncate(scores - peak, temperature, nodes), seeds, positions, temperature
            )
        drawn = scores.argmax(1)
        tokens = backend.download(torch.where(peak[:, 0].isfinite(), drawn, -1))
        asked = [tree.seq.sampling.logprobs for tree in trees]
        counts = [n for n in asked if n is not None]
        counts += [TOP_TOKENS for tree in trees if tree.seq.request.learn or tree.rows[1:]]
        ranking = self._rank(logits, drawn, max(counts)) if counts else None
        outputs = []
        first_row = 0
        for tree, alternatives in zip(trees, asked, strict=True):
            outputs.append(DeviceSamplerOutput(first_row, alternatives or 0, tokens, ranking))
            first_row += len(tree.rows)

        def wait() -> list[DeviceSamplerOutput]:
            backend.synchronise()
            return outputs

        return PendingSample(wait, device_tokens=drawn)

    def _mask(self, logits: Tensor, trees: Sequence[Tree]) -> Tensor:
        masks = {}
        for row, (tree, node) in enumerate((t, n) for t in trees for n in t.rows):
            if grammar := node.seq.grammar:
                try:
                    masks[row] = grammar.mask(node.seq.tokens, node.branch)
                except GrammarError as error:  # the other jobs of the pass go on
                    if node.depth:
                        tree.reject_all()
                    else:
                        node.seq.refuse(error)
        if not masks:
            return logits
        rows = self._backend.upload(list(masks))
        banned = self._backend.send(torch.from_numpy(~np.stack(list(masks.values()))))
        return logits.index_copy(0, rows, logits[rows].masked_fill(banned, -torch.inf))

    def _edit(self, logits: Tensor, nodes: Sequence[Node]) -> Tensor:
        found = {
            row: edits(node.seq.sampling, node.text(), node.seq.prompt_length)
            for row, node in enumerate(nodes)
            if has_edits(node.seq.sampling, node.seq.generated + node.depth)
        }
        if not found:
            return logits
        places = np.concatenate([row * logits.shape[1] + e.ids for row, e in found.items()])
        values = np.concatenate([[e.bias, e.factor, e.fine] for e in found.values()], 1)
        at = self._backend.send(torch.from_numpy(places))
        bias, factor, fine = self._backend.send(torch.from_numpy(values))
        biased = logits.take(at) + bias
        edited = torch.where(biased > 0, biased / factor, biased * factor) - fine
        return logits.flatten().scatter(0, at, edited.float()).view_as(logits)

    def _truncate(self, scores: Tensor, temperature: Tensor, nodes: Sequence[Node]) -> Tensor:
        """The best score of each row is 0."""
        vocabulary, settings = scores.shape[1], [node.seq.sampling for node in nodes]
        limits = [(min(s.top_k or vocabulary, vocabulary), s.top_p, s.min_p) for s in settings]
        if set(limits) == {(vocabulary, 1, 0)}:
            return scores
        columns = self._backend.send(torch.tensor(limits, dtype=torch.float64))
        top_k, top_p, min_p = columns.split(1, 1)
        temperature = temperature[:, None].clamp_min(1e-30)
        cut = (min_p.log() * temperature).float()
        if any(k < vocabulary or p < 1 for k, p, _ in limits):
            ranked = scores.sort(1, descending=True).values
            kth = ranked.gather(1, top_k.long() - 1)
            mass = _mass(ranked / temperature).masked_fill(ranked < kth, 0).cumsum(1)
            count = (mass < top_p * mass[:, -1:]).sum(1, keepdim=True).clamp_max(vocabulary - 1)
            cut = cut.maximum(torch.where(top_p < 1, ranked.gather(1, count), kth))
        return scores.masked_fill(scores < cut, -torch.inf)

    def _rank(self, logits: Tensor, drawn: Tensor, count: int) -> Ranking:
        scores = logits - logits.amax(1, keepdim=True)
        total = (_mass(scores).sum(1, keepdim=True).double() / UNIT).log()
        best, ids = scores.topk(min(count, scores.shape[1]))
        chosen = (scores.gather(1, drawn[:, None]) - total)[:, 0]
        return Ranking(*map(self._backend.download, (ids, best - total, chosen)))


def _mass(scores: Tensor) -> Tensor:
    return (scores.exp() * UNIT).long()
