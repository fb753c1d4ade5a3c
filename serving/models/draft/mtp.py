"""The target's own multi-token prediction (MTP) head, in the parts that an EAGLE-3 head has.

A version holds the head's layer, less any experts, which stay as the checkpoint has them. It also
holds the target's output layer, cut down to the draft vocabulary.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from serving.layers.attention import Attention
from serving.models.draft.draft_model import FineTunedWeights
from serving.models.draft.eagle3 import token_ids
from serving.models.draft.shapes import Shapes, count_rows
from serving.models.draft.sibling.network import PlainFactory
from serving.models.loader.checkpoint import Checkpoint, dequantised, select_rows
from serving.models.spec import ModelSpec, Weights
from serving.ops.base import AttentionLayer, Backend, Elementwise

# Before any traffic, the vocabulary is the first ids, which BPE gives to the commonest tokens, and
# the last, which are the special ones.
FIRST_TOKENS, LAST_TOKENS = 31744, 1024


def layer_shapes(spec: ModelSpec) -> Shapes:
    tensors = spec.mtp_tensors().items()
    return {name: tensor.shape for name, tensor in tensors if ".experts." not in name}


def expected_shapes(spec: ModelSpec, head: str, tensors: Mapping[str, Tensor]) -> Shapes:
    vocabulary = max(count_rows(tensors, "d2t"), 1)
    return layer_shapes(spec) | {
        "lm_head.weight": (vocabulary, spec.hidden_size),
        "d2t": (vocabulary,),
    }


def untrained_tensors(target: Checkpoint) -> dict[str, Tensor]:
    """Read the head as the checkpoint has it."""
    spec = target.spec
    ids = torch.arange(spec.vocab_size)
    ids = ids[(ids < FIRST_TOKENS) | (ids >= spec.vocab_size - LAST_TOKENS)]
    output = dequantised(select_rows(target.matrix(f"{spec.output_module}.weight"), ids))
    tensors = {name: target.tensor(name) for name in layer_shapes(spec)}
    return tensors | {"lm_head.weight": output, "d2t": ids - torch.arange(len(ids))}


class MtpHead:
    embedding = None  # it uses the target's
    router = None  # it has no topic adapters

    def __init__(
        self, tensors: Mapping[str, Tensor], target: Weights, backend: Backend, int8: bool = False
    ) -> None:
        self._spec = spec = target.spec
        self.token_ids = token_ids(tensors)
        factory = PlainFactory(FineTunedWeights(target, tensors), backend, int8)
        make, name = backend.linears(int8=int8), f"model.layers.{spec.num_layers}"
        target_norm = spec.final_norm(factory.parameter(spec.final_norm_module).to(backend.device))
        self.fuse = backend.elementwise(Elementwise(spec.hidden_size, target_norm))
        of_embedding, of_state = tensors[f"{name}.mtp_fc.weight"].chunk(2, 1)
        self._embedding_fc = make(
            of_embedding, norm=spec.build_norm(factory, f"{name}.mtp_embedding_norm")
        )
        self._state_fc = make(of_state, norm=spec.build_norm(factory, f"{name}.mtp_hidden_norm"))
        layer = spec.build_layer(factory, spec.num_layers)
        assert isinstance(layer.attention, Attention)
        self._attention, self._mlp = layer.attention, layer.mlp
        norm = spec.build_norm(factory, f"{name}.mtp_norm")
        self._final_norm = backend.elementwise(Elementwise(spec.hidden_size, norm))
        self.logits = make(tensors["lm_head.weight"])

    def attention_layer(self, positions: int) -> AttentionLayer:
        rotary = self._spec.rotary(positions).to(self.token_ids.device)
        return self._attention.cache_layer(rotary, float16=False)

    def inputs(self, features: Tensor) -> Tensor:
        return self._spec.last_hidden_state(features).contiguous()

    def qkv(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        x = self._state_fc(states, self._embedding_fc(embeddings))
        return self._attention.qkv_proj(x), x

    def after_attention(self, x: Tensor, attended: Tensor, adapters: Tensor | None) -> Tensor:
        return self._final_norm(self._mlp(self._attention.output(x, attended, residual=x)))
