"""Training, exporting and importing drafters, with quantised targets and draft models."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from conf.errors import UserError
from conf.schema import TrainConfig
from datastore.home import open_home
from datastore.registry.model_registry import Registry
from pipeline.cli.entrypoint import run_command
from serving.models.draft.drafter import DrafterSpec
from serving.models.loader.loading import open_checkpoint
from serving.models.target_head import TargetHead
from tests.support.engines import CheckedLLM, ask, drafter_of, random_head
from tests.support.gguf_files import write_gguf
from tests.support.models import save_tiny_chat
from tests.support.training import (
    HEAD_ONLY,
    NO_DRAFTS,
    distil,
    eagle3_recipe,
    float32_logits,
    numbered,
    replay_of,
    traffic,
    with_empty_registry,
)
from training.recipes.draft_model import DraftModelRecipe
from training.recipes.eagle3_folder import write_head
from training.release.deployment import load_drafter
from training.release.erasure import erase_tenants
from training.release.transfer import import_version


@pytest.fixture(scope="module")
def chat(smol, tmp_path_factory):
    folder = save_tiny_chat(tmp_path_factory.mktemp("chat"), smol.folder, intermediate_size=96)
    return open_checkpoint(str(folder))


@pytest.fixture(scope="module")
def chat_gguf(chat, tmp_path_factory):
    path = tmp_path_factory.mktemp("chat") / "chat-Q5_0.gguf"
    return open_checkpoint(str(write_gguf(path, chat, ["Q5_0"])))


def test_labels_come_from_an_output_layer_that_stays_quantised(tiny_gguf):
    head = TargetHead(tiny_gguf).to("cpu")
    assert head.output.matrix.codes.dtype == torch.uint8
    features = torch.randn(7, tiny_gguf.spec.feature_size)
    states = head.norm(tiny_gguf.spec.last_hidden_state(features))
    expected = (states @ tiny_gguf.tensor("lm_head.weight").T).softmax(1).topk(16)
    tokens, probs = head.top_tokens(features)
    assert tokens.tolist() == expected.indices.tolist()
    torch.testing.assert_close(probs, expected.values)


@pytest.mark.long
def test_a_head_learns_a_gguf_target_and_is_exported(tiny_gguf, tmp_path):
    llm = CheckedLLM(tiny_gguf, draft=NO_DRAFTS)
    llm.run(*numbered(traffic(40, 0, learn=True)))
    recipe = eagle3_recipe(tiny_gguf, learning_rate=3e-3)
    replay, _ = replay_of(llm, 0.1)
    llm = CheckedLLM(tiny_gguf, draft=HEAD_ONLY)
    requests = traffic(8, 0)
    passes = []
    for steps in (0, 40):
        weights = distil(recipe, replay, steps)
        llm.swap(drafter_of(tiny_gguf, weights))
        counted = [llm.counted(request) for request in requests]
        passes.append(sum(counts["passes"] for _, counts in counted))
    assert [replies[0] for replies, _ in counted] == [llm.plain(each) for each in requests]
    assert passes[1] < 0.9 * passes[0]
    write_head(weights, tiny_gguf, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 10000


@pytest.mark.long
def test_a_gguf_draft_model_is_trained_and_exported_for_transformers(chat, chat_gguf, tmp_path):
    tokenizers = chat.load_tokenizer().serialise(), chat_gguf.load_tokenizer().serialise()
    llm = CheckedLLM(chat, draft=NO_DRAFTS)
    llm.run(*numbered([ask([i, 5], 12, learn=True, temperature=1) for i in range(8)]))
    recipe = DraftModelRecipe(DrafterSpec(chat, chat_gguf, tokenizers), TrainConfig(lora_rank=4))
    weights = distil(recipe, replay_of(llm, 0.1)[0], 3)
    recipe.export(weights, tmp_path, None)

    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    pieces = list(range(9))
    with torch.no_grad():
        ours = float32_logits(recipe, weights, pieces)
        theirs = loaded(torch.tensor([pieces])).logits[0]
    torch.testing.assert_close(theirs, ours, atol=2e-3, rtol=1e-3)
    exported = open_checkpoint(str(tmp_path)).load_tokenizer()
    assert exported.encode("In  2024", True) == chat_gguf.load_tokenizer().encode("In  2024", True)


@pytest.mark.long
def test_an_imported_drafter_keeps_its_tenants_and_is_erased_with_them(chat, chat_gguf, tmp_path):
    def home_of(checkpoint, name):
        with open_home(tmp_path / name, name, checkpoint.fingerprint, "sqlite") as home:
            with_empty_registry(home.path)
            return home

    def import_into(model, home, *options):
        arguments = [f"from_home={source.path}", f"model={model}", f"home={home}", *options]
        run_command("drafters", ["import", *arguments])

    source, destination = home_of(chat, "source"), home_of(chat_gguf, "destination")
    learned = drafter_of(chat, random_head(chat))
    unfit = drafter_of(chat, random_head(chat) | {"fc.weight": torch.ones(3, 3)})
    for drafter in (unfit, learned):
        import_version(Registry(None, source.path, chat.fingerprint), drafter, {"a", "b"}, "test")

    with pytest.raises(UserError, match=r"version 1 does not fit .* fc\.weight"):
        import_into(chat_gguf.path, destination.path, "version=1")
    with pytest.raises(UserError, match="made for another model"):
        import_into(chat.folder, destination.path)
    source.write_erasures(["b"])
    with pytest.raises(UserError, match="learned from b, who is being erased"):
        import_into(chat_gguf.path, destination.path)
    source.write_erasures([])

    import_into(chat_gguf.path, destination.path)
    registry = Registry(None, destination.path, chat_gguf.fingerprint)
    (version,) = registry.versions()
    assert (registry.serving().number, version.tenants) == (1, {"a", "b"})
    served = DrafterSpec(chat_gguf).open(load_drafter(registry, version))
    assert served["fc.weight"].equal(random_head(chat)["fc.weight"])
    erase_tenants(["a"], None, destination.path, chat_gguf.fingerprint)
    assert (registry.versions(), registry.serving().number) == ([], None)
    assert not list(destination.path.rglob("*.safetensors"))
