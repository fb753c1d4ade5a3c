"""Computes a target's features with transformers."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from conf.errors import UserError, summary
from serving.core.batch import TextOwner
from serving.models.external.checkpoint import ExternalSpec, transformers_config
from serving.models.loader.checkpoint import Checkpoint
from serving.models.target_head import TargetHead
from serving.ops.select import has_bfloat16

PROBE_TOKENS = 8
MAX_LOGIT_ERROR = 0.1  # as a share of the logits' spread


class TransformersSource:
    """Runs one sequence at a time, each with a cache of transformers' own."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # which would go to the log
        assert isinstance(checkpoint.spec, ExternalSpec)
        self._spec = checkpoint.spec
        self._device = device
        self._caches: WeakKeyDictionary[TextOwner, Any] = WeakKeyDictionary()
        self._last_states = torch.empty(0)
        try:
            network = AutoModelForCausalLM.from_pretrained(
                checkpoint.folder,
                config=transformers_config(checkpoint.folder, checkpoint.overrides),
                dtype="auto" if has_bfloat16(device.type) else torch.float32,
                trust_remote_code=False,
            )
        except Exception as error:  # each architecture fails in its own way
            raise UserError(f"transformers cannot load the model: {summary(error)}") from None
        self._network = network.to(device).eval()
        network.get_submodule(self._spec.norm_name).register_forward_pre_hook(self._keep_input)
        self._check_logits(checkpoint)

    def features(self, owner: TextOwner, start: int, end: int) -> Tensor:
        cache = self._caches.get(owner) if start else None
        first = start if cache is not None else 0  # a model may return no cache
        features, output = self._run(self._network.base_model, owner.tokens[first:end], cache)
        self._caches[owner] = output.get("past_key_values")
        return features[start - first :]

    @torch.no_grad()
    def _run(self, network: Any, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        inputs = torch.tensor([tokens], device=self._device)
        options = {} if cache is None else {"past_key_values": cache}
        output = network(input_ids=inputs, use_cache=True, output_hidden_states=True, **options)
        aux_states = [output.hidden_states[index] for index in self._spec.aux_layers]
        states = [each.reshape(len(tokens), -1) for each in (*aux_states, self._last_states)]
        return torch.cat(states, 1).float(), output

    def _keep_input(self, module: object, inputs: tuple[Tensor, ...]) -> None:
        self._last_states = inputs[0]

    def _check_logits(self, checkpoint: Checkpoint) -> None:
        """Refuse a model whose logits do not follow from its features as training assumes."""
        features, output = self._run(self._network, list(range(1, PROBE_TOKENS + 1)), None)
        theirs = output.logits[0].float().cpu().log_softmax(1)
        ours = TargetHead(checkpoint).logits(features.cpu()).log_softmax(1)
        if not (ours - theirs).std() <= MAX_LOGIT_ERROR * theirs.std():
            raise UserError(
                f"{type(self._network).__name__} makes its logits in an unusual way,"
                " so no head can be distilled from its hidden states"
            )
