"""Finds a model's GGUF files: from a path, in a folder, or on the hub."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import hf_hub_download, list_repo_files

from conf.errors import UserError
from serving.models.loader.hub import NotOnDiskError, hub_errors, snapshot

SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")


def find_gguf(model: str, revision: str | None, *, fetch: bool = True) -> list[Path] | None:
    """Return the files of FILE.gguf, FOLDER, FOLDER:TAG or REPO:TAG, or None for another model."""
    path = Path(model).expanduser()
    tag = ""
    if not path.exists() and ":" in model:
        model, _, tag = model.rpartition(":")
        path = Path(model).expanduser()
        if not path.exists() and not model.startswith(("/", ".", "~")):
            return _on_hub(model, tag, revision, fetch)

    if path.is_dir() and (tag or (any(path.glob("*.gguf")) and not _has_safetensors(path))):
        path /= _choose(_names_in(path), tag, model)
    elif tag or path.is_dir() or not (path.is_file() or path.suffix == ".gguf"):
        return None
    if revision:
        raise UserError(f"revision is for a model on the hub, and {model} is on disk")
    # The file itself is not resolved: in the hub's cache, it links to a file without its name.
    return [path.parent.resolve() / name for name in _splits(path.name)]


def _has_safetensors(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def _names_in(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*.gguf")]


def _splits(name: str) -> list[str]:
    """Return the names of all of a model's files, given any one of them."""
    split = SPLIT.search(name)
    if not split or not int(split[1]):
        return [name]
    return [SPLIT.sub(f"-{n:05}-of-{split[1]}", name) for n in range(1, int(split[1]) + 1)]


def _choose(names: Iterable[str], tag: str, place: str) -> str:
    """Choose the model whose name ends in `tag`, which is a quantisation or a file's name."""
    # Where a model is there both whole and split, the whole file sorts last and is kept.
    models = {
        _stem(name): name
        for name in sorted(names)
        if name.endswith(".gguf") and "mmproj" not in name  # that is a vision encoder
    }
    ending = re.compile(rf"(^|[-._/]){re.escape(_stem(tag))}$" if tag else "", re.IGNORECASE)
    matches = [stem for stem in models if stem == _stem(tag)] or list(filter(ending.search, models))
    if len(matches) == 1:
        return models[matches[0]]
    if not models:
        raise UserError(f"{place} has no GGUF file")
    problem = "several GGUF models" if matches else f"no GGUF file for {tag}"
    raise UserError(f"{place} has {problem}; write {place}:NAME for {', '.join(matches or models)}")


def _stem(name: str) -> str:
    return SPLIT.sub("", name).removesuffix(".gguf")


def _on_hub(repo: str, tag: str, revision: str | None, fetch: bool) -> list[Path]:
    """Download the files of one model in a repository, unless they are all on disk."""
    with contextlib.suppress(UserError):
        folder = snapshot(repo, [], revision, local_files_only=True)
        paths = [folder / name for name in _splits(_choose(_names_in(folder), tag, repo))]
        if all(path.exists() for path in paths):
            return paths
    if not fetch:
        raise NotOnDiskError(f"{repo}:{tag} is not on disk")
    with hub_errors(repo):
        listed = list_repo_files(repo, revision=revision)
    names = _splits(_choose(listed, tag, repo))
    if missing := [name for name in names if name not in listed]:
        raise UserError(f"{repo} lacks the split {missing[0]}")
    with hub_errors(repo):
        first = Path(hf_hub_download(repo, names[0], revision=revision))
        commit = first.parents[names[0].count("/")].name
        return [first, *(Path(hf_hub_download(repo, name, revision=commit)) for name in names[1:])]
