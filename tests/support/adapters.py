"""Random LoRA adapters, made with peft."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.families import TOKENS


def save_adapter(base, folder, **settings):
    """Save a random adapter, and return the logits of the model that it is merged into."""
    # peft imports Triton, which tests/gpu must be the first to do, to turn on its interpreter.
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(init_lora_weights=False, **settings))
    model.save_pretrained(folder)
    with torch.no_grad():
        return model.merge_and_unload()(torch.tensor([TOKENS])).logits[0]
