"""Translates vLLM's --speculative-config into our config keys."""

import logging

from conf.errors import UserError

log = logging.getLogger(__name__)

# Each of vLLM's methods gets that one proposer, where our default would merge several.
METHODS = {
    "ngram": {"method": "suffix", "draft.sources": "request"},
    "suffix": {"method": "suffix"},
    "eagle3": {"method": "eagle3"},
    "mtp": {"method": "eagle3", "draft.head": "mtp"},
    "draft_model": {"method": "osd"},
}
MODEL_KEYS = {"eagle3": "train.start", "draft_model": "draft.model"}  # where `model` goes


def translate(settings: dict[str, str]) -> dict[str, str]:
    """Return the keys that the settings imply. A setting that we do not use gets a warning."""
    unused = dict(settings)
    method = unused.pop("method", None)
    model = unused.pop("model", None)
    if method is None and model:
        method = _infer_method(model)

    keys: dict[str, str] = {}
    if method is not None:
        if method not in METHODS:
            known = ", ".join(METHODS)
            raise UserError(f"--speculative-config: method {method} is not one of {known}")
        keys |= METHODS[method]
        if model and method in MODEL_KEYS:
            keys[MODEL_KEYS[method]] = model
    if count := unused.pop("num_speculative_tokens", None):
        if not count.isdecimal() or not 0 < int(count) < 64:
            raise UserError("--speculative-config: num_speculative_tokens must be from 1 to 63")
        keys["draft.max_rows"] = str(int(count) + 1)  # the newest token has a row too

    for name in unused:
        if name == "revision":
            message = "--speculative-config: revision is not supported; name a folder as model"
            raise UserError(message)
        log.warning("--speculative-config: %s has no effect", name)
    return keys


def _infer_method(model: str) -> str:
    if model in METHODS:
        return model
    return "eagle3" if "eagle" in model.lower() else "draft_model"
