"""Reads text and YAML files that people write, in whatever encoding their editors chose.

`key` is always the config key or flag that named the file. It starts each error's message.
"""

import codecs
from pathlib import Path
from typing import Any

import yaml

from conf.errors import UserError


def read_text(path: Path, key: str) -> str:
    try:
        content = path.expanduser().read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"{key}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{key}: {path} is neither UTF-8 nor UTF-16") from None


def read_yaml(path: Path, key: str) -> dict[str, Any]:
    """Read a mapping. Every scalar stays text, so that `off` and `007` are as they were typed."""
    try:
        document = yaml.load(read_text(path, key), _UniqueKeyLoader)
    except yaml.YAMLError as error:  # its own message quotes the line, which may hold a secret
        mark = getattr(error, "problem_mark", None)
        where = f", from line {mark.line + 1}" if mark else ""
        reason = getattr(error, "note", None) or "this is not YAML"
        if mark and mark.buffer.startswith("\t", mark.pointer):
            reason = "YAML does not allow a tab here; use spaces"
        raise UserError(f"{key}: {path}{where}: {reason}") from None
    if not isinstance(document, dict):
        raise UserError(f"{key}: {path} must hold lines of the form `name: value`")
    return document


class _UniqueKeyLoader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem_mark=node.start_mark, note="a name is given twice")
        return mapping
