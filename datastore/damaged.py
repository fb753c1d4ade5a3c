"""Sets a home's damaged files aside, in its folder `damaged`, so that the rest can go on."""

import logging
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from datastore.files import DamagedFileError, read_document

log = logging.getLogger(__name__)

FOLDER = "damaged"
SQLITE_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def set_aside(home: Path, path: Path, reason: object, *, keep_original: bool = False) -> Path:
    """Move a file or a folder into a new folder under `damaged`, and return that.

    With `keep_original`, a folder is copied instead, so that it can be repaired in place.
    """
    (home / FOLDER).mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=home / FOLDER))
    if keep_original:
        shutil.copytree(path, folder / path.name)
    else:
        with suppress(FileNotFoundError):  # another process has found the same damage
            path.rename(folder / path.name)
    log.warning("%s is damaged (%s), and has been set aside in %s", path, reason, folder)
    return folder


def read_or_set_aside(home: Path, path: Path, version: int) -> dict[str, Any] | None:
    """Read a document that can be learned again. A damaged one is set aside, and gives None."""
    try:
        return read_document(path, version)
    except DamagedFileError as error:
        set_aside(home, path, error.reason)
        return None


def check_database(home: Path, path: Path) -> None:
    """Set a SQLite file aside if it is damaged."""
    if not path.exists():
        return
    try:
        with closing(sqlite3.connect(path, timeout=20)) as database:
            (result,) = database.execute("PRAGMA quick_check(1)").fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode not in SQLITE_DAMAGE:
            raise
        result = str(error)
    if result != "ok":
        folder = set_aside(home, path, result.splitlines()[-1])
        for journal in path.parent.glob(f"{path.name}-*"):
            journal.rename(folder / journal.name)


def expire(home: Path, before: float) -> None:
    """Delete each thing that was set aside, if any file of it was last written before this time."""
    for folder in home.glob(f"{FOLDER}/*/"):
        written = [path.stat().st_mtime for path in (folder, *folder.rglob("*"))]
        if min(written) < before:
            shutil.rmtree(folder)


def delete_all(home: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(home / FOLDER)
