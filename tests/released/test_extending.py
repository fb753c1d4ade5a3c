"""Code that was written from release 0.1's docs/extending.md still runs.

extensions/ holds such code, so never update it to newer names. bigrams.py is that page's example,
word for word.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conf.errors import UserError
from conf.schema import DraftConfig, TrainConfig
from pipeline.bench.methods.replay import can_replay
from pipeline.cli.config import load_config
from serving.drafters import catalogue
from serving.drafters.source import Source
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.light_heads import LIGHT_HEADS
from tests.released.extensions.bigrams import Bigrams
from tests.released.extensions.light_head import Gated
from tests.released.extensions.subclasses import Cautious, Echo, Inspector, Narrowing, Recycler
from tests.support.engines import CheckedLLM, ask
from tests.support.training import distil, replay_of
from training.recipes.base import build_recipe

EXTENSIONS = Path(__file__).parent / "extensions"
REPOSITORY = Path(__file__).parents[2]
PROMPT = [3, 1, 4]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for source in (Bigrams, Echo, Cautious, Recycler, Inspector):
        monkeypatch.setitem(catalogue.SOURCES, source.name, source)
    monkeypatch.setitem(catalogue.POLICIES, "narrowing", Narrowing)
    monkeypatch.setitem(LIGHT_HEADS, "gated", Gated)


def build(model, source, **settings):
    draft = DraftConfig((source,), tune=False, **settings)
    drafter_spec = DrafterSpec(model, head=draft.head)
    return CheckedLLM(model, draft=draft, drafter_spec=drafter_spec, backend="portable")


def only_source(llm):
    (source,) = llm.engine.speculator.proposers
    return source


def serve(llm, **options):
    """Serve a request that allows learning, check its text, and return the engine's counts."""
    request = ask(PROMPT, 24, learn=True, **options)
    replies, counts = llm.counted(request)
    assert replies == [llm.plain(request)]
    return counts


def test_the_example_learns_for_one_tenant_until_it_is_erased(tiny):
    llm = build(tiny, "bigrams")
    assert serve(llm)["drafted"] == 0
    assert serve(llm)["accepted"] > 10
    assert serve(llm, tenant="other")["drafted"] == 0
    llm.core.erase("default")
    assert serve(llm)["drafted"] == 0


def test_a_retriever_gives_continuations(tiny):
    counts = serve(build(tiny, "echo"), logit_bias=dict.fromkeys([1, 2], 60.0))
    assert counts["accepted"] > 5


def test_an_explorer_has_every_step_of_growth(tiny):
    llm = build(tiny, "bigrams", policy="narrowing")
    serve(llm)
    counts = serve(llm)
    assert counts["accepted"] > 10
    assert 2 * counts["passes"] < counts["drafted"] <= 3 * counts["passes"]


def test_a_self_source_adapts(tiny):
    llm = build(tiny, "cautious", policy="levels", width=1)
    assert only_source(llm).skipped == {4, 5}
    counts = serve(llm)
    assert only_source(llm).skipped == set()
    assert counts["passes"] < counts["accepted"] == counts["drafted"] <= 2 * counts["passes"]


def test_a_source_reads_the_targets_logits(tiny):
    llm = build(tiny, "recycler")
    serve(llm)
    assert serve(llm)["accepted"] > 0


def test_a_light_head_is_trained_and_served(tiny):
    llm = build(tiny, "head", head="gated", policy="levels")
    assert serve(llm)["drafted"] == 0
    config = TrainConfig(learning_rate=1e-2, vocabulary=101, unroll=2)
    replay, _ = replay_of(llm, 0)
    tensors = distil(build_recipe(llm.drafter_spec, config), replay, 25)
    llm.swap(DrafterWeights.of(tensors, llm.drafter_spec.fingerprint))
    assert serve(llm)["accepted"] > 5


def test_a_source_finds_every_attribute_under_its_old_name(tiny):
    llm = build(tiny, "inspector")
    serve(llm)
    seen = only_source(llm).seen
    assert seen["source.mode"] == 7
    assert seen["tree.job"] is seen["node.job"]
    assert seen["tree.guesses"] == {"inspector": {1: 0.9}}
    assert [node.branch for node in seen["tree.grown"]] == [(), (1,)]
    sizes = ("vocabulary", "width", "mlp_width", "layers")
    assert [seen[f"kit.target.spec.{name}"] for name in sizes] == [101, 64, 104, 3]


@pytest.mark.parametrize(
    ("name", "replays"),
    [("bigrams", True), ("echo", True), ("recycler", False), ("cautious", False)],
)
def test_replays_decides_whether_bench_runs_a_source_for_real(tiny, name, replays):
    source = only_source(build(tiny, name))
    assert isinstance(source, Source)
    assert source.replays is replays
    assert can_replay(source) is replays


def test_a_source_that_reads_the_cache_can_opt_out_of_replays():
    class CacheReader(Source):
        def propose(self, nodes):
            return [None] * len(nodes)

    assert can_replay(CacheReader())
    CacheReader.replays = False
    assert not can_replay(CacheReader())


def insert_after(file, anchor, text):
    content = file.read_text()
    assert content.count(anchor) == 1, f"{file.name} has no single place for {text!r}"
    file.write_text(content.replace(anchor, anchor + text))


def follow_the_steps(clone):
    """Register the example and the head in a clone, by editing the files that 0.1 named."""
    drafters, schema = clone / "serving" / "drafters", clone / "conf" / "schema.py"
    shutil.copy(EXTENSIONS / "bigrams.py", drafters)
    with (drafters / "catalogue.py").open("a") as file:
        file.write("from serving.drafters.bigrams import Bigrams\nSOURCES['bigrams'] = Bigrams\n")
    insert_after(schema, "SourceName = Literal[", '"bigrams", ')
    preset = "# @package draft\nsources: [bigrams]\ntune: false\n"
    (clone / "conf" / "method" / "bigrams.yaml").write_text(preset)

    with (clone / "serving" / "models" / "light_heads.py").open("a") as file:
        file.write((EXTENSIONS / "light_head.py").read_text() + "LIGHT_HEADS['gated'] = Gated\n")
    insert_after(schema, "HeadName = Literal[", '"gated", ')


USE_THEM = """
import sys

import torch

from conf.schema import EngineConfig
from pipeline.cli.config import load_config
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams
from serving.llm import LLM
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.models.loader.loading import open_checkpoint
from serving.spec_decode.baselines.light_heads.networks import light_head_class
from serving.spec_decode.cost_model import CostModel

model = open_checkpoint(sys.argv[1])


def drafting_sources(*settings):
    draft = load_config([*settings, "draft.tune=false"]).draft
    spec = DrafterSpec(model, head=draft.head)
    config, costs = EngineConfig(cache_tokens=256), CostModel([1, 99], [1, 1])
    llm = LLM(model, config, draft, drafter_spec=spec, decode=str, costs=costs)
    if draft.head == "gated":
        shapes = light_head_class("gated").shapes(model.spec, 2)
        tensors = {name: torch.ones(shape) for name, shape in shapes.items()}
        llm.swap(DrafterWeights.of(tensors | {"d2t": torch.zeros(2).long()}, spec.fingerprint))
    for request_id in ("first", "second"):
        llm.run(Request(request_id, [3, 1, 4], SamplingParams(24)))
    return llm.core.status()["speculation"]["drafted_by_source"].keys()


# The head comes first, so that it cannot depend on the catalogue's having been imported.
assert drafting_sources("draft.sources=[head]", "draft.head=gated") == {"head"}
assert drafting_sources("method=bigrams") == {"bigrams"}
assert "bigrams" in drafting_sources("draft.sources=[request,history,table,head,bigrams]")
"""


@pytest.mark.long
def test_the_steps_for_registering_still_work(tiny, tmp_path):
    for setting in ("draft.sources=[bigrams]", "draft.head=gated"):
        with pytest.raises(UserError):
            load_config([setting])
    for package in ("conf", "serving"):
        shutil.copytree(REPOSITORY / package, tmp_path / package)
    for package in ("datastore", "pipeline"):
        (tmp_path / package).symlink_to(REPOSITORY / package)
    follow_the_steps(tmp_path)
    finished = subprocess.run(
        [sys.executable, "-c", USE_THEM, tiny.folder], cwd=tmp_path, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
