"""API keys, and the tenants that they name."""

import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conf.documents import read_yaml
from conf.errors import UserError
from conf.schema import DEFAULT_TENANT, ApiConfig

log = logging.getLogger(__name__)

TENANT_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
LEARNING = ("shared", "private", "off")


@dataclass(frozen=True)
class Tenant:
    name: str = DEFAULT_TENANT
    learning: str = "shared"


ADMIN = Tenant("", "off")


def _digest(key: str) -> bytes:
    """Keys are looked up by this, so the time that it takes says nothing of them."""
    return hashlib.sha256(key.encode()).digest()


class Keyring:
    """Follows `api.keys_file` as it changes. No message quotes the file: any word may be a key."""

    def __init__(self, config: ApiConfig) -> None:
        key = config.key or os.environ.get("DRAFTLOOP_API_KEY") or os.environ.get("VLLM_API_KEY")
        admin = config.admin_key or os.environ.get("DRAFTLOOP_ADMIN_KEY")
        self._given = [(text, owner) for text, owner in ((key, Tenant()), (admin, ADMIN)) if text]
        self._file = Path(config.keys_file).expanduser().absolute() if config.keys_file else None
        self.required = bool(key or self._file)
        self._error: str | None = None
        self._stamp = self._current_stamp()
        self._owners = self._read()

    @property
    def has_admin(self) -> bool:
        self._refresh()
        return ADMIN in self._owners.values()

    @property
    def error(self) -> str | None:
        self._refresh()
        return self._error

    def owner(self, key: str) -> Tenant | None:
        self._refresh()
        return self._owners.get(_digest(key))

    def _current_stamp(self) -> object:
        try:
            found = self._file and self._file.stat()
        except OSError:
            return None
        return found and (found.st_ino, found.st_ctime_ns, found.st_size)

    def _refresh(self) -> None:
        if (stamp := self._current_stamp()) == self._stamp:
            return
        self._stamp = stamp
        try:
            self._owners, self._error = self._read(), None
        except UserError as error:
            self._error = f"{error}; the earlier keys still hold"
            log.warning("%s", self._error)

    def _read(self) -> dict[bytes, Tenant]:
        owners: dict[bytes, Tenant] = {}
        listed = _listed(read_yaml(self._file, "api.keys_file")) if self._file else []
        for key, owner in (*self._given, *listed):
            if not isinstance(key, str) or not re.fullmatch("[!-~]+", key):
                raise UserError("a key must be ASCII text with no spaces")
            if owners.setdefault(_digest(key), owner) != owner:
                raise UserError("one key is given to two tenants, or to a tenant and the admin")
        return owners


def _listed(document: dict[str, Any]) -> list[tuple[Any, Tenant]]:
    def several(keys: Any) -> list[Any]:
        return keys if isinstance(keys, list) else [keys]

    tenants = document.get("tenants")
    if document.keys() - {"admin", "tenants"} or not isinstance(tenants, dict):
        raise UserError("api.keys_file must have `tenants`, may have `admin`, and nothing else")
    listed = [(key, ADMIN) for key in several(document.get("admin", []))]
    for number, (name, entry) in enumerate(tenants.items(), 1):
        where = f"api.keys_file, tenant number {number}"
        if not re.fullmatch(TENANT_NAME, name):
            raise UserError(f"{where}: a name is up to 64 letters, digits and any of _ . -")
        if not isinstance(entry, dict) or entry.keys() - {"learning"} != {"keys"}:
            raise UserError(f"{where}: it must have `keys`, may have `learning`, and nothing else")
        if (learning := entry.get("learning", "private")) not in LEARNING:
            raise UserError(f"{where}: learning must be one of {', '.join(LEARNING)}")
        listed += [(key, Tenant(name, learning)) for key in several(entry["keys"])]
    return listed
