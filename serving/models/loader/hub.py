"""Fetches a model's files from the hub or its cache, without importing transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from conf.errors import UserError


class NotOnDiskError(UserError):
    """A model would have to be fetched, which the caller did not allow."""


def use_cache(folder: str) -> None:
    """Keep what this process fetches in this folder, as HF_HUB_CACHE would."""
    constants.HF_HUB_CACHE = str(Path(folder).expanduser().resolve())


def snapshot(
    model: str,
    files: list[str],
    revision: str | None = None,
    local_files_only: bool = False,
    config_file: str = "config.json",
) -> Path:
    """Fetch the files that match these patterns, and return their folder.

    The repository must have `config_file`.
    """
    with hub_errors(model):
        if not local_files_only:
            # Take the commit whose files are served. A mirror's listing can name a newer one.
            revision = Path(hf_hub_download(model, config_file, revision=revision)).parent.name
        found = snapshot_download(
            model,
            revision=revision,
            allow_patterns=files,
            ignore_patterns="*/*",
            local_files_only=local_files_only,
        )
    return Path(str(found))


@contextmanager
def hub_errors(model: str) -> Iterator[None]:
    """Turn any failure to fetch a model into a UserError."""
    try:
        yield
    except Exception as error:  # the hub client raises its transport's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, RemoteEntryNotFoundError) and "/config.json" in str(error):
            reason += f" If it has GGUF files, choose one as in {model}:Q4_K_M"
        raise UserError(
            f"model {model!r} is not a folder, and cannot be fetched from the hub: {reason}"
        ) from None
