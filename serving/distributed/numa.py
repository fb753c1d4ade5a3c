"""Keeps a rank on one NUMA node, so that its shard is read from that node's own memory."""

import contextlib
import os
from pathlib import Path

NODES = Path("/sys/devices/system/node")


def cpus_for_rank(rank: int, allowed: set[int], nodes: Path = NODES) -> set[int]:
    """Deal the nodes that have allowed CPUs out to the ranks, in turn."""
    folders = sorted(nodes.glob("node[0-9]*"), key=lambda each: int(each.name.removeprefix("node")))
    by_node = [
        {int(cpu.name.removeprefix("cpu")) for cpu in folder.glob("cpu[0-9]*")} & allowed
        for folder in folders
    ]
    usable = [cpus for cpus in by_node if cpus]
    return usable[rank % len(usable)] if usable else allowed


def pin_rank(rank: int) -> None:
    """Pin every thread of this process. Call it before the weights are loaded."""
    cpus = cpus_for_rank(rank, os.sched_getaffinity(0))
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cpus)
