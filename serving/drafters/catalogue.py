"""Where release 0.1 listed sources and policies.

A name that conf/registry.py lacks is looked for here, so one that is added to a table still works.
"""

from pkgutil import resolve_name

from conf import registry

SOURCES = {
    **{name: resolve_name(path) for name, path in registry.PROPOSERS.items()},
}

POLICIES = {
    **{name: resolve_name(path) for name, path in registry.POLICIES.items()},
}
