"""Repairs the append-only files of the private Redis, or sets them aside."""

import re
import shutil
import subprocess
from pathlib import Path

from datastore.damaged import set_aside

LOG = "server.log"
# What a server logs when it cannot load them. Other failures, such as a full disk, are no damage.
LOAD_ERROR = re.compile(
    r"Bad file format reading|Unexpected end of file reading|Unknown command .* reading"
    r"|Invalid AOF manifest|Found an empty AOF manifest|AOF manifest file contains too long"
    r"|The AOF file .* doesn't exist|the truncated file is not the last file"
)
REPAIR_SECONDS = 120


def check_manifest(folder: Path) -> None:
    """Set aside files whose manifest is missing, which the server would overwrite or forget."""
    files = folder / "appendonlydir"
    if any(file.stat().st_size for file in files.glob("*.aof")) and not _manifest(folder):
        set_aside(folder.parent, files, "its manifest is missing")


def mend(folder: Path) -> bool:
    """Keep what can be read of files that the last server could not load. False if it could."""
    log = folder / LOG
    if not (log.exists() and LOAD_ERROR.search(log.read_text(errors="replace"))):
        return False
    set_aside(folder.parent, folder, "Redis cannot load it", keep_original=True)
    if not _truncate_at_damage(folder):
        shutil.rmtree(folder)
    return True


def _truncate_at_damage(folder: Path) -> bool:
    program = shutil.which("redis-check-aof") or shutil.which("valkey-check-aof")
    if program is None:
        return False
    file = _manifest(folder) or folder / "appendonly.aof"  # Redis 6 has the one file
    result = subprocess.run(
        [program, "--fix", file], input=b"y\n", capture_output=True, timeout=REPAIR_SECONDS
    )
    return b"Successfully truncated" in result.stdout


def _manifest(folder: Path) -> Path | None:
    return next(folder.glob("appendonlydir/appendonly.aof.manifest"), None)
