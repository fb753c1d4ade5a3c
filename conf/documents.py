"""Files that people write."""

import codecs
from pathlib import Path
from typing import Any

import yaml

from conf.errors import UserError


def read_text(path: Path, what: str) -> str:
    try:
        content = path.expanduser().read_bytes()
        wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise UserError(f"{what}: cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{what}: {path} is neither UTF-8 nor UTF-16") from None


class _Loader(yaml.BaseLoader):
    """Leaves every scalar as text, so that `off` and `007` stay as they were typed."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            raise yaml.MarkedYAMLError(problem_mark=node.start_mark, note="a name is given twice")
        return mapping


def read_yaml(path: Path, what: str) -> dict[str, Any]:
    try:
        document = yaml.load(read_text(path, what), _Loader)
    except yaml.YAMLError as error:  # its own message quotes the line, which may hold a secret
        mark, note = getattr(error, "problem_mark", None), getattr(error, "note", None)
        where = f", from line {mark.line + 1}" if mark else ""
        raise UserError(f"{what}: {path}{where}: {note or 'this is not YAML'}") from None
    if not isinstance(document, dict):
        raise UserError(f"{what}: {path} must hold lines of the form `name: value`")
    return document
