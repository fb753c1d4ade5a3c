"""Measures the memory of a process, or of some Python objects. All sizes are in bytes."""

import contextlib
import gc
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType, ModuleType

from torch import Tensor


def resident_bytes(pid: int) -> int:
    return _read_status(pid, "VmRSS")


def private_bytes(pid: int) -> int:
    """Return the resident memory, without shared memory and mapped files."""
    return _read_status(pid, "RssAnon")


def peak_bytes(pid: int) -> int:
    """Return the most resident memory since `reset_peak`."""
    return _read_status(pid, "VmHWM")


def reset_peak(pid: int) -> None:
    with contextlib.suppress(OSError):  # then the peak is that of the process's whole life
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def reachable_bytes(roots: Iterable[object], excluded: Iterable[object]) -> int:
    """Add up the objects that `roots` refer to, other than through `excluded` or through code."""
    seen = {id(each) for each in excluded}
    pending = list(roots)
    total = 0
    while pending:
        each = pending.pop()
        if id(each) in seen or isinstance(each, type | ModuleType | FunctionType):
            continue
        seen.add(id(each))
        if isinstance(each, Tensor):
            total += each.nbytes
        else:
            total += sys.getsizeof(each)
            pending += gc.get_referents(each)
    return total


def _read_status(pid: int, field: str) -> int:
    """Read a size from /proc, or 0 if the kernel gives none."""
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
