"""Stands in for `python -m MODULE` on a machine with only what deploy/gpu-check.sh asks for.

Of a unittest suite it runs just the first test, since Triton's interpreter is slow.
"""

import runpy
import sys
import unittest
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

INSTALLED = ("torch", "triton", "transformers", "llguidance")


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


def first_test(suite):
    while isinstance(suite, unittest.TestSuite):
        suite = next(each for each in suite if each.countTestCases())
    return suite


if __name__ == "__main__":
    hide_other_packages()
    _, _, module, *arguments = sys.argv
    if module == "unittest":
        test = first_test(unittest.defaultTestLoader.loadTestsFromName(arguments[-1]))
        sys.exit(not unittest.TextTestRunner().run(test).wasSuccessful())
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
