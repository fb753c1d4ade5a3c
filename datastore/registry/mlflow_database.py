"""Creates, migrates and purges MLflow's SQLite file under home.

MLflow creates and migrates in many transactions, and could never open what a kill between two had
left. So both are done on a copy. The file's `user_version` tells which MLflow did that last.
"""

import sqlite3
import uuid
import zlib
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from conf.errors import UserError, summary
from datastore.damaged import check_database

DELETED = "Deleted_Internal"  # the stage of a version that MLflow has deleted, and keeps a row of


def local_database(folder: Path) -> str:
    """Bring the database in this folder up to date with the installed MLflow. Return its URI."""
    from mlflow.version import VERSION

    folder.mkdir(exist_ok=True)
    file = folder / "mlflow.db"
    stamp = zlib.crc32(VERSION.encode()) >> 1  # `user_version` is a signed 32-bit number
    try:
        with FileLock(folder / "lock"):
            check_database(folder.parent, file)
            with closing(sqlite3.connect(file, timeout=20)) as database:
                if database.execute("PRAGMA user_version").fetchone() != (stamp,):
                    _migrate(database, folder, stamp)
    except sqlite3.Error as error:
        raise OSError(f"{file}: {error}") from None
    return _uri(file)


def purge_deleted_versions(folder: Path) -> None:
    """Remove the tags of deleted versions, which name tenants, from the very bytes of the file."""
    with closing(sqlite3.connect(folder / "mlflow.db", timeout=20)) as database:
        with database:
            database.execute(
                "DELETE FROM model_version_tags WHERE (name, version) IN"
                " (SELECT name, version FROM model_versions WHERE current_stage = ?)",
                (DELETED,),
            )
        database.execute("VACUUM")


def _migrate(database: sqlite3.Connection, folder: Path, stamp: int) -> None:
    from alembic.util import CommandError
    from mlflow.db import upgrade

    for stale in folder.glob("new-*"):
        stale.unlink()
    scratch = folder / f"new-{uuid.uuid4().hex}.db"
    try:
        with closing(sqlite3.connect(scratch)) as copy:
            database.backup(copy)
            upgrade.callback(_uri(scratch))
            copy.execute(f"PRAGMA user_version = {stamp}")
            copy.backup(database)  # in one transaction
    except CommandError as error:
        raise UserError(f"{folder} needs a later MLflow ({summary(error)})") from None
    finally:
        scratch.unlink(missing_ok=True)


def _uri(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"
