"""Resolves paths as people type them."""

import os
import re
import shlex
import shutil
from pathlib import Path

from conf.errors import UserError
from conf.schema import Config


def absolute(text: str) -> Path:
    return Path(text).expanduser().resolve()


def output_path(text: str) -> Path:
    """Resolve `out`, and check that it can be written before the work that would fill it."""
    out = absolute(text)
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise UserError(f"out={text}: {out.parent} is not a folder that can be written")
    return out


def check_model_path(model: str) -> None:
    """Refuse a mistyped path now. The loader would too, but only after slow imports."""
    paths = model, model.rpartition(":")[0] or model  # it may be FOLDER:Q4_K_M
    if model.startswith(("/", ".", "~")) and not any(Path(p).expanduser().exists() for p in paths):
        raise UserError(f"model {model!r} is not a folder or a GGUF file")


def default_home(model: str, fingerprint: str) -> Path:
    """Return a model's own folder in the user's data folder."""
    data = absolute(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    name = re.sub(r"[^\w.-]", "-", Path(model).resolve().name)
    return data / "draftloop" / f"{name}-{fingerprint[:8]}"


def default_homes(model: str) -> list[Path]:
    """Return the default homes that models of this name have, whatever their weights."""
    pattern = default_home(model, "?" * 8)
    return list(pattern.parent.glob(pattern.name))


def export_folder(config: Config) -> Path | None:
    """Resolve `out`, for a command that exports each champion if it is given one."""
    if not config.out:
        if config.format or config.on_export:
            raise UserError("format and on_export need out=DIR: the folder to export to")
        return None
    out = output_path(config.out)
    if out.exists() and not out.is_dir():
        raise UserError(f"out={config.out} is not a folder")
    export_command(config)
    return out


def export_command(config: Config) -> list[str]:
    """Split `on_export` into a program and its arguments, and check that there is that program."""
    try:
        words = shlex.split(config.on_export or "")
    except ValueError as error:
        raise UserError(f"on_export: {error}") from None
    if words and not shutil.which(words[0]):
        raise UserError(f"on_export: there is no program {words[0]!r}; it runs without a shell")
    return words
