"""MLflow's SQLite file under home.

MLflow makes and migrates its tables in many transactions, and could never open what a kill left.
So both are done on a copy. The file's `user_version` tells which MLflow did that last.
"""

import sqlite3
import uuid
import zlib
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from conf.errors import UserError, summary


def own_database(folder: Path) -> str:
    """Its URI."""
    from mlflow.version import VERSION

    folder.mkdir(exist_ok=True)
    database, stamp = folder / "mlflow.db", zlib.crc32(VERSION.encode()) >> 1
    try:
        with FileLock(folder / "lock"), closing(sqlite3.connect(database, timeout=20)) as own:
            if own.execute("PRAGMA user_version").fetchone() != (stamp,):
                _migrate(own, folder, stamp)
    except sqlite3.Error as error:
        raise OSError(f"{database}: {error}") from None
    return _uri(database)


def _migrate(own: sqlite3.Connection, folder: Path, stamp: int) -> None:
    from alembic.util import CommandError
    from mlflow.db import upgrade

    for stale in folder.glob("new-*"):
        stale.unlink()
    new = folder / f"new-{uuid.uuid4().hex}.db"
    try:
        with closing(sqlite3.connect(new)) as copy:
            own.backup(copy)
            upgrade.callback(_uri(new))
            copy.execute(f"PRAGMA user_version = {stamp}")
            copy.backup(own)  # in one transaction
    except CommandError as error:
        raise UserError(f"{folder} needs a later MLflow ({summary(error)})") from None
    finally:
        new.unlink(missing_ok=True)


def _uri(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"
