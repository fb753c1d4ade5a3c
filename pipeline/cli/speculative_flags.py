"""vLLM's --speculative-config, as our keys."""

import logging

from conf.errors import UserError

log = logging.getLogger(__name__)

METHODS = ("ngram", "suffix", "eagle3", "draft_model")


def translate(settings: dict[str, str]) -> dict[str, str]:
    """It asks for one method, so it gets that one, where the default would merge several."""
    if not settings:
        return {}
    method, model = settings.pop("method", None), settings.pop("model", None)
    if method is None and model:
        method = (
            model if model in METHODS else "eagle3" if "eagle" in model.lower() else "draft_model"
        )
    if method not in (None, *METHODS):
        raise UserError(f"--speculative-config: method {method} is not one of {', '.join(METHODS)}")
    ours: dict[str, str] = {}
    if method in ("ngram", "suffix"):
        ours = {"method": "suffix"} | ({"draft.sources": "request"} if method == "ngram" else {})
    elif method == "eagle3":
        ours = {"method": "eagle3"} | ({"train.start": model} if model else {})
    elif method:
        ours = {"method": "osd"} | ({"draft.model": model} if model else {})
    if count := settings.pop("num_speculative_tokens", None):
        if not count.isdecimal() or not 0 < int(count) < 64:
            raise UserError("--speculative-config: num_speculative_tokens must be from 1 to 63")
        ours["draft.max_rows"] = str(int(count) + 1)
    for key in settings:
        if key == "revision":
            raise UserError(f"--speculative-config: {key} is not supported; name a folder as model")
        log.warning("--speculative-config: %s has no effect", key)
    return ours
