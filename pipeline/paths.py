"""Resolves paths as people type them."""

import os
from pathlib import Path

from conf.errors import UserError


def absolute(text: str) -> Path:
    return Path(text).expanduser().resolve()


def output_path(text: str) -> Path:
    """Resolve `out`, and check that it can be written before the work that would fill it."""
    out = absolute(text)
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise UserError(f"out={text}: {out.parent} is not a folder that can be written")
    return out


def check_model_path(model: str) -> None:
    """Refuse a mistyped model folder now. The loader would too, but only after slow imports."""
    if model.startswith(("/", ".", "~")) and not Path(model).expanduser().is_dir():
        raise UserError(f"model {model!r} is not a folder")
