"""Stands in for `python -m MODULE` on a machine with only what deploy/gpu-check.sh asks for."""

import runpy
import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

INSTALLED = ("torch", "triton", "transformers")


def with_dependencies(names):
    found = set()
    pending = list(names)
    while pending:
        name = canonicalize_name(pending.pop())
        if name in found:
            continue
        found.add(name)
        for requirement in map(Requirement, metadata.requires(name) or []):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                pending.append(requirement.name)
    return found


def hide_other_packages():
    allowed = with_dependencies(INSTALLED) | {"draftloop"}
    for module, distributions in metadata.packages_distributions().items():
        if allowed.isdisjoint(map(canonicalize_name, distributions)):
            sys.modules.setdefault(module, None)  # importing it now fails


if __name__ == "__main__":
    hide_other_packages()
    _, _, module, *arguments = sys.argv
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
