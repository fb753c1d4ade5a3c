"""The layout's one rule that import-linter cannot check."""

import tomllib
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]
MAX_SOURCE_FILES = 12


def test_no_folder_has_more_than_a_dozen_source_files():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    counts = Counter(
        str(file.parent.relative_to(ROOT))
        for package in project["tool"]["importlinter"]["root_packages"]
        for file in (ROOT / package).rglob("*")
        if file.suffix in (".py", ".c", ".h") and file.name != "__init__.py"
    )
    assert "serving/engine" in counts
    assert {folder: count for folder, count in counts.items() if count > MAX_SOURCE_FILES} == {}
