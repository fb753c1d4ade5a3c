"""The default method must not pay for the papers' presets, or for the names of release 0.1."""

import subprocess
import sys
from pathlib import Path

import pytest

UNWANTED = (
    "serving.spec_decode.baselines",
    "serving.drafters",
    "serving.engine.job",
    "serving.models.light_heads",
)

SERVE_THE_DEFAULT_METHOD = """
import sys

from pipeline.cli.config import load_config
from serving.models.loader.loading import open_checkpoint
from serving.spec_decode.cost_model import CostModel
from tests.support.engines import CheckedLLM, ask, drafter_of, random_head

model = open_checkpoint(sys.argv[1])
llm = CheckedLLM(model, draft=load_config([]).draft, costs=CostModel([1, 99], [1, 1]))
llm.swap(drafter_of(model, random_head(model)))
llm.run(ask([3, 1, 4, 3, 1], 24, learn=True), ask([2, 7], 24, learn=True, temperature=0.5))
assert llm.core.status()["speculation"]["drafted"] > 0
llm.core.restore(llm.core.state())
llm.core.erase("default")
print(*sys.modules)
"""


@pytest.mark.long
def test_the_default_method_imports_no_baseline_and_no_alias(tiny):
    """import-linter cannot see the imports that conf/registry.py asks for by name."""
    finished = subprocess.run(
        [sys.executable, "-c", SERVE_THE_DEFAULT_METHOD, tiny.folder],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    modules = finished.stdout.split()
    assert "serving.spec_decode.merged_policy" in modules
    assert [name for name in modules if name.startswith(UNWANTED)] == []
