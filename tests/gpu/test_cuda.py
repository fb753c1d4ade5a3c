"""The CUDA back end: on a GPU if there is one, and otherwise in Triton's interpreter.

On unittest alone, so that deploy/gpu-check.sh needs few packages.
"""

# ruff: noqa: E402

import os
import random
import tempfile
import unittest
import warnings
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from serving.core.batch import ForwardBatch

GPU = torch.cuda.is_available()

with mock.patch.dict(os.environ, INTERPRET := {"TRITON_INTERPRET": str(int(not GPU))}):
    try:
        import triton  # noqa: F401
    except ImportError:
        raise unittest.SkipTest("needs triton") from None
    from serving.ops.cuda import cache, metadata
    from serving.ops.cuda.backend import CudaBackend
    from serving.ops.cuda.layers.weights import pack
    from serving.ops.cuda.noise import perturb
    from serving.sampling.device import DeviceSampler

from conf.schema import DraftConfig
from serving.core.batch import Segment
from serving.core.noise import gumbels, noise_key, seed_key
from serving.core.tree import Tree
from serving.models.causal_lm import CausalLM
from serving.models.loader.loading import open_checkpoint
from serving.ops.base import AttentionLayer, CacheExtras, Expert, RMSNorm
from serving.ops.quant.int8 import round_trip
from serving.ops.reference.backend import TorchBackend
from serving.sampling.grammar import Grammar
from serving.sampling.host import logprobs, sample
from tests.gpu.matrices import FORMATS, random_matrix
from tests.support.engines import (
    GRAMMARS,
    CheckedLLM,
    Oracle,
    ask,
    drafter_of,
    random_head,
    sequence_of,
)
from tests.support.families import FAMILIES
from tests.support.models import save_tiny

DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16 if GPU else torch.float16  # the interpreter has no bfloat16 products
ROUNDING = torch.finfo(DTYPE).eps
needs_gpu = unittest.skipUnless(GPU, "needs an NVIDIA GPU")
needs_grammars = unittest.skipUnless(find_spec("llguidance"), "needs llguidance")


def matmul_in_any_row(a, b, dtype):
    """For the interpreter. BLAS rounds a row by its place in the tile, unlike tensor cores."""
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)


class Case(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        self.enterContext(mock.patch.dict(os.environ, INTERPRET))
        self.enterContext(np.errstate(all="ignore"))  # the interpreter computes masked lanes too
        self.enterContext(mock.patch.object(np, "matmul", matmul_in_any_row))
        self.backend = CudaBackend(DEVICE, DTYPE)

    def assert_near(self, found, expected, roundings):
        error = (found.cpu() - expected).abs().max() / expected.abs().max()
        self.assertLess(error, roundings * ROUNDING)


class Kernels(Case):
    def test_linear_is_right_and_the_same_in_any_batch(self):
        for inputs, outputs, gated, int8 in [(160, 64, 0, 0), (75, 37, 1, 0), (75, 37, 1, 1)]:
            weight = torch.randn(outputs * (1 + gated), inputs).to(DTYPE)
            bias, norm = torch.randn(len(weight)), RMSNorm(torch.randn(inputs), 1e-5)
            x, residual = torch.randn(70, inputs), torch.randn(70, outputs)
            expected = norm(x) @ (round_trip(weight) if int8 else weight.float()).T + bias
            if gated:
                expected = torch.nn.functional.silu(expected[:, :outputs]) * expected[:, outputs:]
            x, added = x.to(DEVICE), residual.to(DEVICE)
            for exact in (False, True):
                make = CudaBackend(DEVICE, DTYPE, exact).linears(int8=bool(int8))
                layer = make(*weight.chunk(1 + gated), bias=bias, norm=norm, gated=bool(gated))
                self.assert_near(whole := layer(x, added), expected + residual, 3)
            for rows in (slice(5, 6), slice(60, 69)):
                self.assertTrue(torch.equal(layer(x[rows], added[rows]), whole[rows]))

    def test_a_tree_gives_the_bits_of_plain_decoding(self):
        """Trees lie across the edges of a block and of a split, which is made small."""
        self.enterContext(mock.patch.object(metadata, "SPLIT", 128))
        self.enterContext(mock.patch.object(cache, "SPLIT", 128))
        for shape, trunk, first in [((6, 2, 48, 0, 0), 61, 1), ((2, 1, 16, 40, 1), 126, 0)]:
            heads, kv_heads, dim, _, normed = shape
            angles, rng = torch.rand(200, dim // 2) * 6, random.Random(trunk)
            rotary, gains = torch.cat([angles.cos(), angles.sin()], 1), torch.randn(2 * normed, dim)
            parents = [rng.randint(max(trunk - 1, trunk + i - 3), trunk + i - 1) for i in range(9)]
            qkv, pages = torch.randn(trunk + 9, (heads + 2 * kv_heads) * dim), [*range(9)][::-1]
            tree = Segment(pages, first, len(qkv) - first, trunk, parents, first)

            def cache_on(backend):
                norms = [RMSNorm(gain.to(backend.device), 1e-6) for gain in gains]  # noqa: B023
                table = rotary.to(backend.device)  # noqa: B023
                return backend.cache([AttentionLayer(*shape[:3], table, shape[3], *norms)], 9)  # noqa: B023

            ours, reference = cache_on(self.backend), cache_on(TorchBackend())
            expected = reference.attend(0, qkv[first:].clone(), reference.build_metadata([tree]))
            qkv = qkv.to(DEVICE)
            together = ours.attend(0, qkv[first:], ours.build_metadata([tree]))
            self.assert_near(together, expected, 4)
            path = [trunk + 8]
            while path[0] >= trunk:
                path.insert(0, parents[path[0] - trunk])
            for position, index in enumerate(path, trunk - 1):
                step = ours.build_metadata([Segment(pages, position, 1, position + 1, first=first)])
                alone = ours.attend(0, qkv[index : index + 1], step)
                self.assertTrue(torch.equal(alone[0], together[index - first]))

    def test_the_noise_is_the_hosts(self):
        seeds, ids = [0, -5, 2**63 - 1], torch.randint(200_000, (1500,))
        upload, temperature = self.backend.upload, torch.ones(3, device=DEVICE)
        arguments = upload([*map(seed_key, seeds)]), upload([7] * 3), temperature, ids.to(DEVICE)
        found = perturb(torch.zeros(3, 1500, device=DEVICE), *arguments).cpu()
        expected = np.stack([gumbels(noise_key(seed, 7), ids.numpy()) for seed in seeds])
        np.testing.assert_allclose(found, expected, atol=1e-5)

    def test_the_device_samples_as_the_host_does(self):
        options = [
            {"temperature": 0},
            {},
            {"top_k": 3},
            {"top_p": 0.6, "temperature": 1.5},
            {"min_p": 0.3},
            {"top_k": 20, "top_p": 0.5},
            {"repetition_penalty": 3.0, "logit_bias": {9: 4.0}},
            {"min_tokens": 3, "stop_tokens": frozenset(range(30))},
        ]
        requests = [
            ask(range(20), **{"temperature": 1, "seed": seed, "logprobs": 2} | option)
            for seed, option in enumerate(options * 12)
        ]
        logits = torch.randn(len(requests), 40) * 2
        logits[-1, 3] = torch.nan
        trees = [Tree(sequence_of(request)) for request in requests]
        *sound, broken = DeviceSampler(self.backend).launch(trees, logits.to(DEVICE)).wait()
        for sampled, request, row in zip(sound, requests, logits.numpy(), strict=False):
            self.assertEqual(
                token := sampled.token(0), sample(row, request.sampling, request.prompt, 20)
            )
            found, expected = sampled.logprobs(0, token), logprobs(row, token, 2)
            self.assertAlmostEqual(found.chosen, expected.chosen, 4)
            np.testing.assert_allclose(found.top, expected.top, atol=1e-4)
        self.assertRaises(FloatingPointError, broken.token, 0)


class QuantisedWeights(Case):
    def test_a_lookup_dequantises_every_format_exactly(self):
        tokens = torch.tensor([36, *range(18), 36])
        for name in FORMATS:
            whole = random_matrix(name, 37, 288)
            for matrix in (whole, whole.columns(32, 171), whole.columns(5, 80)):
                with self.subTest(name, shape=matrix.shape):
                    found = self.backend.embedding(matrix)(tokens.to(DEVICE))
                    self.assertTrue(torch.equal(found.cpu(), matrix.float()[tokens]))

    def test_a_matrix_takes_the_bits_of_its_format(self):
        bits = {"Q4_0": 4.5, "Q5_1": 6, "Q8_0": 8.5, "Q4_K": 4.625, "Q6_K": 6.5625}
        for name, expected in bits.items():
            buffers = pack(random_matrix(name, 4, 512), DEVICE, DTYPE).buffers
            held = sum(each.untyped_storage().nbytes() for each in buffers if each is not None)
            self.assertEqual(held * 8 / (4 * 512), expected)

    def check_layer(self, parts, gated=False, rows=3):
        """Compare with the reference, and the last row with itself alone."""
        inputs, outputs = parts[0].shape[1], sum(map(len, parts))
        norm = RMSNorm(torch.randn(inputs), 1e-5)
        options = {"bias": torch.randn(outputs), "norm": norm, "gated": gated}
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs // (1 + gated))
        expected = TorchBackend().linears()(*parts, **options)(x, residual)
        layer = self.backend.linears(int8=True)(*parts, **options)  # which must leave them alone
        x, residual = x.to(DEVICE), residual.to(DEVICE)
        self.assert_near(whole := layer(x, residual), expected, 3)
        self.assertTrue(torch.equal(layer(x[-1:], residual[-1:]), whole[-1:]))

    def test_a_product_is_right_in_every_format(self):
        for name in FORMATS:
            with self.subTest(name):
                self.check_layer([random_matrix(name, 19, 171)])

    def test_parts_may_be_stored_alike_or_not(self):
        layers = [
            (["Q4_K", "Q4_K"], True),
            (["Q4_K", "Q6_K"], True),
            (["Q4_K", "Q4_K", "Q6_K"], False),
            (["act-order", "act-order", "float", "Q5_1"], False),
        ]
        for names, gated in layers:
            with self.subTest(names):
                parts = [
                    torch.randn(19, 75) if name == "float" else random_matrix(name, 19, 75)
                    for name in names
                ]
                self.check_layer(parts, gated)
        shard = random_matrix("act-order", 70, 288).columns(64, 160)
        self.check_layer([shard.rows(slice(35)), shard.rows(slice(35, 70))], gated=True, rows=66)

    def test_only_an_unrounded_output_layer_serves_as_the_embedding(self):
        floats, tokens = torch.randn(9, 64), torch.tensor([8, 0, 3])
        for weight in (floats.to(DTYPE), random_matrix("Q6_K", 9, 64)):
            lookup = self.backend.tied_embedding(self.backend.linears()(weight))
            self.assertTrue(torch.equal(lookup(tokens.to(DEVICE)).cpu(), weight.float()[tokens]))
        for weight, int8 in (floats, False), (floats.to(DTYPE), True):
            self.assertIsNone(self.backend.tied_embedding(self.backend.linears(int8=int8)(weight)))


class Waits(torch.overrides.TorchFunctionMode):
    """Notes the calls that would wait for a GPU."""

    NAMES = ("item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__")

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if (name := getattr(function, "__name__", "")) in self.NAMES:
            self.seen.append(name)
        return function(*arguments, **keywords or {})


class QuantisedModel:
    """A checkpoint with tied embeddings, whose matrices are random, in every format."""

    def __init__(self, checkpoint):
        self.spec = replace(checkpoint.spec, tied=True)
        self.tensor = checkpoint.tensor
        shapes, formats = self.spec.tensor_shapes(), cycle(FORMATS)
        self._matrices = {
            name: random_matrix(next(formats), *shape)
            for name, shape in shapes.items()
            if len(shape) == 2
        }

    def __contains__(self, name):
        return name in self.spec.tensor_shapes()

    def matrix(self, name):
        return self._matrices[name]


class Families(Case):
    def checkpoint(self, name, **changes):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        return open_checkpoint(str(save_tiny(folder, **FAMILIES[name] | changes)))

    def test_logits_are_near_the_references(self):
        # Not token 0, which is Gemma's padding and has logits of 0.
        batch = ForwardBatch(range(1, 10), [Segment([0], 0, 9, 9)], range(9))
        for name in ("gpt-oss", "gemma4-small", "gemma4-moe", "qwen3.5-moe"):
            with self.subTest(name):
                checkpoint = self.checkpoint(name, initializer_range=0.05)
                targets = (CausalLM(checkpoint, each) for each in (self.backend, TorchBackend()))
                found, expected = (
                    each.forward(batch, each.new_cache(1, 16))[0] for each in targets
                )
                # The median, since rounding may give a token other experts.
                errors = (found.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
                self.assertLess(errors.median(), 16 * ROUNDING)

    def test_a_row_without_a_router_gets_the_expert_that_it_names(self):
        weights = [(torch.randn(8, 40), torch.randn(50, 8)) for _ in range(2)]
        x = torch.cat([torch.randn(3, 40), torch.tensor([[2.0], [0], [1]])], 1)
        results = []
        for backend in (self.backend, TorchBackend()):
            experts = [Expert(*map(backend.linears(), pair)) for pair in weights]
            results.append(backend.experts(None, experts)(x.to(backend.device)))
        self.assert_near(*results, 4)
        self.assertFalse(results[0][1].any())

    def test_speculation_and_batches_change_nothing(self):
        layers = {
            "qwen3.5": {"layer_types": ["linear_attention", "full_attention"]},
            "gpt-oss": {"sliding_window": 4, "num_local_experts": 3, "num_experts_per_tok": 2},
        }
        for name, changes in layers.items():
            checkpoint = self.checkpoint(name, num_hidden_layers=2, **changes)
            limits = {"max_requests": 2, "max_batch_tokens": 16, "prefill_chunk": 16}
            target, draft = CausalLM(checkpoint, self.backend), DraftConfig(tune=False, max_rows=5)
            llm = CheckedLLM(checkpoint, draft=draft, on=target, cache_tokens=256, **limits)
            requests = [ask([5, 17], 6, logprobs=1), ask(range(13), 6, logprobs=1)]
            plain = [llm.plain(request) for request in requests]
            scripts = {each.id: reply.tokens for each, reply in zip(requests, plain, strict=True)}
            llm.use(Oracle(scripts, 2, decoy=True))
            replies, counts = llm.counted(*requests)
            self.assertEqual(replies, plain)
            self.assertGreaterEqual(counts["accepted"], 4)


class WholeEngine(Case):
    @classmethod
    def setUpClass(cls):
        folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.tiny = open_checkpoint(
            str(save_tiny(folder, "qwen3", num_hidden_layers=2, head_dim=16))
        )

    def llm(self, backend=None, **draft):
        draft = DraftConfig(tune=False, **{"max_rows": 5} | draft)
        target = CausalLM(self.tiny, backend or self.backend)
        return CheckedLLM(self.tiny, draft=draft, on=target, cache_tokens=256, grammars=GRAMMARS)

    def test_logits_are_near_the_references(self):
        def logits(weights, backend):
            target, segment = CausalLM(weights, backend), Segment([1, 0], 0, 19, 19)
            batch, kv_cache = ForwardBatch(range(19), [segment], range(19)), target.new_cache(2, 32)
            if GPU:  # so that the next pass replays a graph
                target.forward(batch, kv_cache)
            return target.forward(batch, kv_cache)[0]

        for weights in (self.tiny, QuantisedModel(self.tiny)):
            self.assert_near(logits(weights, self.backend), logits(weights, TorchBackend()), 8)

    def test_graphs_are_captured_ahead_and_change_no_logit(self):
        target = CausalLM(self.tiny, self.backend)
        lazy, ahead = (target.new_cache(1, 16, CacheExtras(graph_rows=rows)) for rows in (0, 2))
        for start, count in (0, 2), (2, 1):
            segment = Segment([0], start, count, start + count)
            batch = ForwardBatch([5] * count, [segment], [count - 1])
            self.assertTrue(target.forward(batch, ahead)[0].equal(target.forward(batch, lazy)[0]))
            self.assertEqual(len(ahead._graph_runners[0]._replays), 3)

    def test_a_prompts_tiles_give_the_bits_of_decodings(self):
        from serving.ops.cuda.layers.linear import PROMPT_ROWS, tiles_agree

        x, weight = torch.randn(PROMPT_ROWS, 200, device=DEVICE), torch.randn(40, 200)
        for layer in (
            self.backend.linears()(weight),
            self.backend.linears()(weight, weight, gated=True),
        ):
            self.assertTrue(layer(x)[-3:].equal(layer(x[-3:])))
        if GPU:
            self.assertTrue(tiles_agree(x.device, DTYPE), "so prompts get the slower tiles")

    def test_speculation_and_batches_change_nothing(self):
        llm = self.llm()
        requests = [ask([5, 17, 30], 7, logprobs=1), ask([9] * 14, 6, temperature=1, logprobs=0)]
        plain = [llm.plain(request) for request in requests]
        scripts = {request.id: reply.tokens for request, reply in zip(requests, plain, strict=True)}
        llm.use(Oracle(scripts, 2, decoy=True))
        replies, counts = llm.counted(*requests)
        self.assertEqual(replies, plain)
        self.assertGreaterEqual(counts["accepted"], 4)

    @needs_grammars
    def test_each_row_is_masked_for_its_own_branch(self):
        llm = self.llm()
        request = ask([5, 17], 9, grammar='start: /[0-9]/ "ab" /[x-z]/', stop_tokens=frozenset([0]))
        (reply,), counts = llm.counted(request)
        self.assertEqual(reply, llm.plain(request))
        self.assertEqual((reply.tokens[1:3], reply.tokens[4:]), ([11, 12], [0]))
        self.assertGreaterEqual(counts["accepted"], 2)

    @needs_grammars
    def test_a_limit_met_on_a_drafted_branch_does_not_fail_the_reply(self):
        llm, mask, failed = self.llm(), Grammar.mask, []
        request = ask([5, 17], 9, grammar='start: "ab" /[x-z]/', stop_tokens=frozenset([0]))

        def fragile(grammar, tokens, branch=()):
            if branch:
                failed.append(grammar._draft.at(tokens, branch).consume_token(1))  # it is banned
            return mask(grammar, tokens, branch)

        with mock.patch.object(Grammar, "mask", fragile):
            self.assertEqual(llm.run(request), [llm.plain(request)])
        self.assertIn(False, failed)

    def test_the_head_drafts_what_it_would_on_a_cpu(self):
        """The device must find by itself how much of each draft the host is going to accept."""
        requests = [ask([5, 17, 30], 9, logit_bias={4: 99.0}), ask([9], 8, logit_bias={7: 99.0})]
        scripts, depths = {}, {}
        for request, token, depth in zip(requests, (4, 7), (2, 1), strict=True):
            scripts[request.id], depths[request.id] = [token] * 9, depth

        def root_proposals(backend):
            llm, seen = self.llm(backend, head_depth=2, max_rows=8), {}
            head, propose = llm.core.trained, llm.core.trained.propose

            def note(nodes):
                roots = []
                if nodes[0].depth:
                    return [None] * len(nodes)
                for node, proposal in zip(nodes, propose(nodes), strict=True):
                    if proposal and not node.depth:
                        seen[tuple(node.text())] = max(proposal.probs.values())
                        best = max(proposal.probs, key=proposal.probs.get)
                        roots.append(node.child(best, 1, "head"))
                for child, proposal in zip(roots, propose(roots) if roots else [], strict=True):
                    if proposal and proposal.probs:
                        seen[*child.text(), "drafted"] = max(proposal.probs.values())
                return [None] * len(nodes)

            head.propose = note
            llm.swap(drafter_of(self.tiny, random_head(self.tiny)))
            llm.use(Oracle(scripts, depths), head)
            llm.run(*requests)
            return seen

        found, expected = root_proposals(self.backend), root_proposals(TorchBackend())
        self.assertGreaterEqual(sum("drafted" in text for text in found), 4)
        for text, prob in found.items():
            self.assertAlmostEqual(prob, expected[text], delta=prob * 40 * ROUNDING)

    def steady_steps(self):
        """An engine with every proposer at work, whose next steps have shapes that it has seen."""
        llm = self.llm(head_depth=2, max_rows=2)
        llm.swap(drafter_of(self.tiny, random_head(self.tiny)))
        options = {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "logit_bias": {4: 99.0}}
        llm.engine.add(
            llm.engine.prepare(replace(ask([4, 4, 4], 40, logprobs=1, **options), learn=True))
        )
        for _ in range(3):
            llm.engine.step()
        return llm.engine

    def test_a_step_waits_once(self):
        engine = self.steady_steps()
        spy = mock.patch.object(self.backend, "synchronise", wraps=self.backend.synchronise)
        with spy as synchronise, Waits() as waits:
            engine.step()
            self.assertEqual((synchronise.call_count, waits.seen), (1, []))
            torch.ones(1).item()
        self.assertEqual(waits.seen, ["item"])
        self.assertTrue(engine.counts["accepted"])

    @needs_gpu
    def test_torch_itself_sees_one_wait_and_a_replayed_graph(self):
        engine = self.steady_steps()
        torch.cuda.set_sync_debug_mode("warn")
        self.addCleanup(torch.cuda.set_sync_debug_mode, "default")
        replay = torch.cuda.CUDAGraph.replay
        with (
            warnings.catch_warnings(record=True) as caught,
            mock.patch.object(
                torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
            ) as spy,
        ):
            warnings.simplefilter("always")
            engine.step()
        self.assertLessEqual(sum("synchronizing" in str(each.message) for each in caught), 1)
        self.assertEqual(spy.call_count, 3)  # the target, and the head's paths and chains

    @needs_gpu
    def test_the_cache_takes_its_share_of_the_device(self):
        target = CausalLM(self.tiny, self.backend)
        settings = {"on": target, "cache_tokens": None, "memory_share": 0.1}
        self.assertEqual(
            CheckedLLM(self.tiny, **settings).engine.cache.block_manager.size * 16, 2 * 64 * 256
        )
        CheckedLLM(self.tiny, max_requests=10**6, **settings).run(ask([1, 2]))
        total = torch.cuda.mem_get_info()[1]
        self.assertTrue(0.01 < torch.cuda.max_memory_reserved() / total <= 0.1)
