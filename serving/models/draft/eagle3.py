"""The EAGLE-3 head. This one definition serves and trains, under EAGLE-3's own tensor names.

A row pairs a state (the target's fused features at one token, or the head's own output) with the
embedding of the next token, and predicts the token after that.

A topic adapter is a few more neurons in the MLP, which are switched on for one kind of traffic. So
rows with different topic adapters share a pass and a KV cache, and each exports as a wider MLP.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from serving.models.draft.eagle3_config import CONFIG, HeadConfig
from serving.models.draft.shapes import Shapes, count_rows
from serving.models.draft.topic_router import ADAPTERS, TopicRouter, topic_shapes
from serving.models.spec import ModelSpec
from serving.ops.base import AttentionLayer, LinearMaker, RMSNorm

TOPIC_ADAPTER_SIZE = 64
MLP_AXES = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}  # along which each has the neurons

# Tensors that only some published heads have.
EMBEDDING = "embed_tokens.weight"
INPUT_NORM = "input_norm.weight"  # over all the auxiliary hidden states together
FC_NORM = "fc_norm.{}.weight"  # over each of them (EAGLE-3.1)
Q_NORM, K_NORM = "midlayer.self_attn.q_norm.weight", "midlayer.self_attn.k_norm.weight"


def head_shapes(
    spec: ModelSpec, vocabulary: int, intermediate_size: int, adapters: int = 0
) -> Shapes:
    """List the tensors of a head with this draft vocabulary size and this many topic adapters."""
    hidden = spec.hidden_size
    q_size = spec.heads * spec.head_dim
    kv_size = spec.kv_heads * spec.head_dim
    shapes: Shapes = {}
    if adapters:
        neurons = adapters * TOPIC_ADAPTER_SIZE
        shapes["adapters.gate_proj.weight"] = (neurons, hidden)
        shapes["adapters.up_proj.weight"] = (neurons, hidden)
        shapes["adapters.down_proj.weight"] = (hidden, neurons)
        shapes |= topic_shapes(adapters)
    return shapes | {
        "fc.weight": (hidden, spec.aux_size),
        "midlayer.input_layernorm.weight": (hidden,),
        "midlayer.hidden_norm.weight": (hidden,),
        "midlayer.self_attn.q_proj.weight": (q_size, 2 * hidden),
        "midlayer.self_attn.k_proj.weight": (kv_size, 2 * hidden),
        "midlayer.self_attn.v_proj.weight": (kv_size, 2 * hidden),
        "midlayer.self_attn.o_proj.weight": (hidden, q_size),
        "midlayer.post_attention_layernorm.weight": (hidden,),
        "midlayer.mlp.gate_proj.weight": (intermediate_size, hidden),
        "midlayer.mlp.up_proj.weight": (intermediate_size, hidden),
        "midlayer.mlp.down_proj.weight": (hidden, intermediate_size),
        "norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
        "d2t": (vocabulary,),  # target id minus draft id
    }


def expected_shapes(spec: ModelSpec, head: str, tensors: Mapping[str, Tensor]) -> Shapes:
    """Return the shapes that these tensors must have, given the sizes that they chose."""
    config = HeadConfig.of(tensors, spec)
    optional: list[Shapes] = [
        {CONFIG: (count_rows(tensors, CONFIG),)},
        {EMBEDDING: (spec.vocab_size, spec.hidden_size)},
        {INPUT_NORM: (spec.aux_size,)},
        {FC_NORM.format(index): (spec.hidden_size,) for index in range(len(spec.aux_layers))},
        {Q_NORM: (spec.head_dim,), K_NORM: (spec.head_dim,)},
    ]
    shapes = head_shapes(
        replace(spec, heads=config.heads, kv_heads=config.kv_heads),
        vocabulary=max(count_rows(tensors, "d2t"), 1),
        intermediate_size=max(count_rows(tensors, "mlp.up_proj.weight"), 1),
        adapters=count_rows(tensors, ADAPTERS),
    )
    for group in optional:
        if group.keys() & tensors.keys():
            shapes |= group
    return shapes


def has_input_norm(tensors: Mapping[str, Tensor]) -> bool:
    return INPUT_NORM in tensors or FC_NORM.format(0) in tensors


def token_ids(tensors: Mapping[str, Tensor]) -> Tensor:
    """Return the target's token id for each of the head's outputs."""
    return tensors["d2t"] + torch.arange(len(tensors["d2t"]), device=tensors["d2t"].device)


def mlp_weights(tensors: Mapping[str, Tensor], adapters: range) -> dict[str, Tensor]:
    """Return the MLP's weights, widened by these topic adapters, which are numbered from 1."""
    start = (adapters.start - 1) * TOPIC_ADAPTER_SIZE
    size = len(adapters) * TOPIC_ADAPTER_SIZE
    weights = {}
    for part, axis in MLP_AXES.items():
        name = f"midlayer.mlp.{part}.weight"
        weight = tensors[name]
        if adapters:
            extra = tensors[f"adapters.{part}.weight"].narrow(axis, start, size)
            weight = torch.cat([weight, extra], axis)
        weights[name] = weight
    return weights


class Eagle3Head:
    """One decoder layer and an output layer, in parts: `fuse`, `qkv`, `after_attention`, `logits`.

    The caller runs the attention itself: paged when serving, and unrolled when training.
    """

    def __init__(self, tensors: Mapping[str, Tensor], spec: ModelSpec, make: LinearMaker) -> None:
        def layer(name: str) -> Tensor:
            return tensors[f"midlayer.{name}.weight"]

        def norm(weight: Tensor) -> RMSNorm:
            return RMSNorm(weight.float(), config.eps)

        def optional_norm(name: str) -> RMSNorm | None:
            return norm(tensors[name]) if name in tensors else None

        self._config = config = HeadConfig.of(tensors, spec)
        self._spec = spec
        self._q_norm, self._k_norm = optional_norm(Q_NORM), optional_norm(K_NORM)
        self.embedding = tensors.get(EMBEDDING)  # None if it uses the target's
        self.token_ids = token_ids(tensors)
        self._fc = make(tensors["fc.weight"], norm=optional_norm(INPUT_NORM))
        fc_norms = map(FC_NORM.format, range(len(spec.aux_layers)))
        self._fc_norms = [norm(tensors[name]) for name in fc_norms if name in tensors]
        # Each half of the input has its own norm, which a back end can fuse into a linear layer.
        halves = [layer(f"self_attn.{part}_proj").chunk(2, 1) for part in "qkv"]
        of_embedding, of_state = zip(*halves, strict=True)
        self._embedding_qkv = make(*of_embedding, norm=norm(layer("input_layernorm")))
        self._hidden_norm = norm(layer("hidden_norm"))
        self._state_qkv = make(*of_state, norm=self._hidden_norm)
        self._attention_out = make(layer("self_attn.o_proj"))
        count = len(tensors.get(ADAPTERS, ()))
        gate, up, down = mlp_weights(tensors, range(1, count + 1)).values()
        self._gate_up = make(gate, up, norm=norm(layer("post_attention_layernorm")), gated=True)
        self._down = make(down)
        self.router = TopicRouter(tensors) if count else None
        self._neuron_masks = _neuron_masks(len(up), count).to(up.device)
        self._final_norm = norm(tensors["norm.weight"])
        logits_norm = None if config.norm_output else self._final_norm
        self.logits = make(tensors["lm_head.weight"], norm=logits_norm)

    def attention_layer(self, positions: int) -> AttentionLayer:
        config = self._config
        rotary = config.rotary(positions).to(self.token_ids.device)
        sizes = config.heads, config.kv_heads, self._spec.head_dim
        return AttentionLayer(*sizes, rotary, q_norm=self._q_norm, k_norm=self._k_norm)

    def inputs(self, features: Tensor) -> Tensor:
        """Select what `fuse` takes from the target's features."""
        return self._spec.aux_hidden_states(features)

    def fuse(self, aux_states: Tensor) -> Tensor:
        if self._fc_norms:
            parts = zip(self._fc_norms, aux_states.chunk(len(self._fc_norms), 1), strict=True)
            aux_states = torch.cat([norm(part) for norm, part in parts], 1)
        return self._fc(aux_states)

    def qkv(self, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the queries, keys and values, and what `after_attention` goes on from."""
        return self._state_qkv(states, self._embedding_qkv(embeddings)), states

    def after_attention(self, states: Tensor, attended: Tensor, adapters: Tensor | None) -> Tensor:
        """Finish the layer. `adapters` gives each row's topic adapter, if there is a router."""
        if self._config.norm_before_residual:
            states = self._hidden_norm(states)
        states = self._attention_out(attended, states)
        neurons = self._gate_up(states)
        if adapters is not None:
            neurons = neurons * self._neuron_masks.index_select(0, adapters)
        states = self._down(neurons, states)
        return self._final_norm(states) if self._config.norm_output else states


def _neuron_masks(neurons: int, adapters: int) -> Tensor:
    """Mark the MLP's neurons that are on under each topic adapter. Row 0 is for none."""
    base = neurons - adapters * TOPIC_ADAPTER_SIZE
    masks = torch.zeros(adapters + 1, neurons)
    masks[:, :base] = 1
    for index in range(adapters):
        start = base + index * TOPIC_ADAPTER_SIZE
        masks[index + 1, start : start + TOPIC_ADAPTER_SIZE] = 1
    return masks
