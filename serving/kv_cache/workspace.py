"""What a GPU must keep free beside the weights and the KV cache."""

import torch

from serving.core.batch import ForwardBatch, Segment, pages_for
from serving.models.causal_lm import CausalLM
from serving.models.spec import ModelSpec

SAMPLER_COPIES = 12  # of the logits, counted in float32: sorted, summed in int64, and perturbed
SPARE_BYTES = 512 << 20  # for the head's weights, the graphs' own buffers and fragmentation
TRAINER_BASE_BYTES = 2 << 30  # its CUDA context and its activations
BYTES_PER_TRAINED_WEIGHT = 20  # the weight, its gradient, Adam's two moments and the average


def largest_pass(rows: int, context: int) -> ForwardBatch:
    """Lay out a pass at the end of the longest context. All its pages are page 0."""
    rows = min(rows, context)
    segment = Segment([0] * pages_for(context), context - rows, rows, trunk=context)
    return ForwardBatch([0] * rows, [segment], [rows - 1])


def measure_workspace(target: CausalLM, rows: int, context: int, sampled_rows: int) -> int:
    """Run the largest pass, and return the bytes that passes and their sampling need."""
    device = target.backend.device
    cache = target.new_cache(1, context)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    target.forward(largest_pass(rows, context), cache)
    target.backend.synchronise()
    activations = torch.cuda.max_memory_allocated(device) - before
    sampling = SAMPLER_COPIES * sampled_rows * target.spec.vocab_size * torch.float32.itemsize
    return 2 * activations + sampling + SPARE_BYTES  # CUDA graphs have a pool of their own


def trainer_bytes(spec: ModelSpec, small: ModelSpec | None) -> int:
    """Estimate the memory of a trainer that shares the GPU, with a head and any small model."""
    tables = spec.vocab_size * spec.hidden_size * (1 if spec.tied else 2)
    layer = (spec.active_weights() - spec.vocab_size * spec.hidden_size) // spec.num_layers
    head = layer + 5 * spec.hidden_size**2  # with the features' projection and its wider inputs
    frozen = tables + (2 * small.active_weights() if small else 0)  # to train, and to evaluate
    return TRAINER_BASE_BYTES + BYTES_PER_TRAINED_WEIGHT * head + 2 * frozen
