"""API keys, and the tenants that they belong to."""

import copy
import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from conf.documents import read_yaml
from conf.errors import UserError
from conf.schema import DEFAULT_TENANT, ApiConfig

log = logging.getLogger(__name__)

TENANT_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
KEY_TEXT = "[!-~]+"
LEARNING_MODES = ("shared", "private", "off")
LIMITS = ("max_open", "requests_per_minute")


@dataclass(frozen=True)
class Tenant:
    name: str = DEFAULT_TENANT
    # "shared" traffic may train the drafter that all tenants use, "private" traffic helps only
    # its own tenant, and with "off" nothing is kept.
    learning: str = "shared"
    max_open: int | None = None  # choices running or waiting
    requests_per_minute: int | None = None


def upstream_key(config: ApiConfig) -> str | None:
    key = config.upstream_key or os.environ.get("DRAFTLOOP_UPSTREAM_KEY")
    if key and not re.fullmatch(KEY_TEXT, key):
        raise UserError("api.upstream_key must be ASCII text with no spaces")
    return key


def configured_tenant(name: str | None, config: ApiConfig) -> Tenant:
    """Return the tenant that the config key `tenant` names, as `api.keys_file` describes it."""
    if name is None:
        return Tenant()
    if not re.fullmatch(TENANT_NAME, name):
        raise UserError("tenant: a name is up to 64 letters, digits and any of _ . -")
    if not config.keys_file:
        return Tenant(name)
    tenant = Keyring(config).tenant_named(name)
    if tenant is None and name != DEFAULT_TENANT:
        raise UserError(f"tenant={name} is not in api.keys_file")
    return tenant or Tenant()


ADMIN = Tenant("", "off")  # the owner of the admin keys; no real tenant's name is empty


class _Entry(NamedTuple):
    key: object  # as it was given, so perhaps not text
    owner: Tenant


class Keyring:
    """Finds the tenant of an API key, and reloads `api.keys_file` whenever that changes.

    No message quotes the file, since any word of it may be a key.
    """

    def __init__(self, config: ApiConfig) -> None:
        key = config.key or os.environ.get("DRAFTLOOP_API_KEY") or os.environ.get("VLLM_API_KEY")
        admin_key = config.admin_key or os.environ.get("DRAFTLOOP_ADMIN_KEY")
        self._configured: list[_Entry] = []
        if key:
            self._configured.append(_Entry(key, Tenant()))
        if admin_key:
            self._configured.append(_Entry(admin_key, ADMIN))
        self._file = Path(config.keys_file).expanduser().absolute() if config.keys_file else None
        self.required = bool(key or self._file)  # whether a client needs a key
        self._error: str | None = None
        self._loaded_version = self._file_version()
        self._owners = self._load()

    @property
    def has_admin(self) -> bool:
        self._reload_if_changed()
        return ADMIN in self._owners.values()

    @property
    def error(self) -> str | None:
        """Why the file's latest change was not applied."""
        self._reload_if_changed()
        return self._error

    def owner(self, key: str) -> Tenant | None:
        self._reload_if_changed()
        return self._owners.get(_digest(key))

    def tenant_named(self, name: str) -> Tenant | None:
        return next((each for each in self._owners.values() if each.name == name), None)

    def snapshot(self) -> Self:
        """Return a copy for another process. It has only the keys' digests, and reads no file."""
        self._reload_if_changed()
        snapshot = copy.copy(self)
        snapshot._configured, snapshot._file, snapshot._loaded_version = [], None, None
        return snapshot

    def update(self, snapshot: Self) -> None:
        """Take the keys of a later snapshot."""
        self._owners, self._error = snapshot._owners, snapshot._error

    def _file_version(self) -> object:
        """Return a value that changes whenever the file is written or replaced."""
        if self._file is None:
            return None
        try:
            stat = self._file.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_ctime_ns, stat.st_size

    def _reload_if_changed(self) -> None:
        version = self._file_version()
        if version == self._loaded_version:
            return
        self._loaded_version = version
        try:
            self._owners = self._load()
            self._error = None
        except UserError as error:
            self._error = f"{error}; the earlier keys still hold"
            log.warning("%s", self._error)

    def _load(self) -> dict[bytes, Tenant]:
        """Return the owner of each key, by the key's digest."""
        entries = list(self._configured)
        if self._file:
            entries += _parse_keys_file(read_yaml(self._file, "api.keys_file"))
        owners: dict[bytes, Tenant] = {}
        for key, owner in entries:
            if not isinstance(key, str) or not re.fullmatch(KEY_TEXT, key):
                raise UserError("a key must be ASCII text with no spaces")
            if owners.setdefault(_digest(key), owner) != owner:
                raise UserError("one key is given to two tenants, or to a tenant and the admin")
        return owners


def _digest(key: str) -> bytes:
    """Hash a key, so that the time that a lookup takes reveals nothing of the real ones."""
    return hashlib.sha256(key.encode()).digest()


def _parse_keys_file(document: dict[str, Any]) -> list[_Entry]:
    tenants = document.get("tenants")
    if document.keys() - {"admin", "tenants"} or not isinstance(tenants, dict):
        raise UserError("api.keys_file must have `tenants`, may have `admin`, and nothing else")
    entries = [_Entry(key, ADMIN) for key in _as_list(document.get("admin", []))]
    for number, (name, settings) in enumerate(tenants.items(), 1):
        where = f"api.keys_file, tenant number {number}"
        if not re.fullmatch(TENANT_NAME, name):
            raise UserError(f"{where}: a name is up to 64 letters, digits and any of _ . -")
        if not isinstance(settings, dict) or settings.keys() - {"learning", *LIMITS} != {"keys"}:
            raise UserError(
                f"{where}: it must have `keys`, may have `learning`, `max_open` and"
                " `requests_per_minute`, and nothing else"
            )
        learning = settings.get("learning", "private")
        if learning not in LEARNING_MODES:
            raise UserError(f"{where}: learning must be one of {', '.join(LEARNING_MODES)}")
        limits = {key: str(settings[key]) for key in LIMITS if key in settings}
        for key, value in limits.items():
            if not re.fullmatch(r"[1-9][0-9]{0,8}", value):
                raise UserError(f"{where}: {key} must be a whole number from 1")
        tenant = Tenant(name, learning, **{key: int(value) for key, value in limits.items()})
        entries += [_Entry(key, tenant) for key in _as_list(settings["keys"])]
    return entries


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
