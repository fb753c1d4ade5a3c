"""The default method must not pay for the papers' presets, or for the names of release 0.1."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import drafter_of, random_head

UNWANTED = (
    "serving.spec_decode.baselines",
    "serving.drafters",
    "serving.engine.job",
    "serving.models.light_heads",
)

SERVE_THE_DEFAULT_METHOD = """
import sys
from pathlib import Path

from conf.schema import EngineConfig
from pipeline.cli.config import load_config
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.llm import LLM
from serving.models.draft.drafter import DrafterWeights
from serving.spec_decode.cost_model import CostModel

model, head = sys.argv[1:]
draft = load_config([]).draft
costs = CostModel([1, 99], [1, 1])
llm = LLM(model, EngineConfig(cache_tokens=256), draft, decode=str, costs=costs)
llm.run(Request("greedy", [3, 1, 4, 3, 1], SamplingParams(24)))
llm.swap(DrafterWeights(Path(head).read_bytes(), llm.drafter_spec.fingerprint))
llm.run(Request("sampled", [2, 7], SamplingParams(24, temperature=0.5)))
assert llm.core.status()["drafter"]["asked"] > 0
llm.core.restore(llm.core.state())
llm.core.erase("default")
print(*sys.modules)
"""


@pytest.mark.long
def test_the_default_method_imports_no_baseline_and_no_alias(tiny, tmp_path):
    """import-linter cannot see the imports that conf/registry.py asks for by name."""
    head = tmp_path / "head.safetensors"
    head.write_bytes(drafter_of(tiny, random_head(tiny)).weights)
    finished = subprocess.run(
        [sys.executable, "-c", SERVE_THE_DEFAULT_METHOD, tiny.folder, head],
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    modules = finished.stdout.split()
    assert "serving.spec_decode.native.policy" in modules
    assert [name for name in modules if name.startswith(UNWANTED)] == []
