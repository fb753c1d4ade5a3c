"""The folder that holds all local state for one model."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock, Timeout

from conf.errors import UserError
from conf.schema import DEFAULT_TENANT
from datastore.damaged import read_or_set_aside
from datastore.files import DamagedFileError, read_document, write_document

FORMAT = 1
ENGINE_STATE_FORMAT = 1
ERASURES_FORMAT = 1
MANIFEST = "home.json"
ALLOWED_IN_NEW_HOME = {"lock", f"{MANIFEST}.partial", "lost+found"}

StoreKind = Literal["redis", "sqlite"]


class HomeInUseError(UserError):
    """Another command holds the home's lock."""


class HomeModel(NamedTuple):
    """The model that a home was made for."""

    name: str
    fingerprint: str


@dataclass(frozen=True)
class Home:
    """A home that this command has locked, and the small documents in it."""

    path: Path
    store: StoreKind  # where traces go when there is no redis.url

    @property
    def log_cursors(self) -> Path:
        """The file that says how far `learn` has read each of the default tenant's logs."""
        return self.path / "logs.json"

    def log_cursors_of(self, tenant: str) -> Path:
        return self.log_cursors if tenant == DEFAULT_TENANT else self.path / f"logs.{tenant}.json"

    def read_engine_state(self) -> dict[str, Any] | None:
        return read_or_set_aside(self.path, self.path / "engine.json", ENGINE_STATE_FORMAT)

    def write_engine_state(self, state: dict[str, Any]) -> None:
        write_document(self.path / "engine.json", ENGINE_STATE_FORMAT, state)

    def read_erasures(self) -> list[str]:
        return pending_erasures(self.path)

    def write_erasures(self, tenants: list[str]) -> None:
        if tenants:
            write_document(self.path / "erasures.json", ERASURES_FORMAT, {"tenants": tenants})
        else:
            (self.path / "erasures.json").unlink(missing_ok=True)


@contextmanager
def open_home(path: Path, model: str, fingerprint: str, store: StoreKind) -> Iterator[Home]:
    """Lock a model's home, and make it if it is new. `store` applies only to a new one."""
    lock = _lock(path)
    try:
        manifest = read_document(path / MANIFEST, FORMAT)
        if manifest is None:
            manifest = {"model": model, "fingerprint": fingerprint, "store": store}
            write_document(path / MANIFEST, FORMAT, manifest)
        check_home(path, model, fingerprint)
        home = Home(path, manifest["store"])
        home.read_engine_state()  # refuse unknown formats before anything starts
        with suppress(DamagedFileError):  # that stops learning, but not serving
            home.read_erasures()
        yield home
    finally:
        lock.release()


def model_of_home(path: Path) -> HomeModel:
    """Read which model a home is for. This takes no lock, so the home may be in use."""
    manifest = read_document(path / MANIFEST, FORMAT) if path.is_dir() else None
    if manifest is None:
        raise UserError(
            f"{path} is not a draftloop home; name the home or the model that was served"
        )
    return HomeModel(manifest.get("model", ""), manifest.get("fingerprint", ""))


def pending_erasures(path: Path) -> list[str]:
    """Return the tenants whose erasure was asked for and has not finished. This takes no lock."""
    document = read_document(path / "erasures.json", ERASURES_FORMAT) or {}
    return document.get("tenants", [])


def check_home(path: Path, model: str, fingerprint: str) -> None:
    """Refuse a home that was made for another model. This takes no lock."""
    own = model_of_home(path)
    if own.fingerprint != fingerprint:
        raise UserError(
            f"home {path} was made for another model ({own.name}, whose weights"
            f" differ from those of {model}); choose another home"
        )


def _lock(path: Path) -> FileLock:
    """Take the folder's lock, unless it holds something other than a home."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        names = {entry.name for entry in path.iterdir()} - ALLOWED_IN_NEW_HOME
        if names and MANIFEST not in names:
            raise UserError(
                f"home {path} holds other files, and no {MANIFEST}; choose a new or empty folder"
            )
        lock = FileLock(path / "lock")
        lock.acquire(blocking=False)
    except Timeout:
        raise HomeInUseError(f"home {path} is in use by another draftloop") from None
    except OSError as error:
        raise UserError(f"cannot use {path} as home: {error.strerror}") from None
    return lock
