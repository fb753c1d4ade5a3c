"""The real command on a hybrid model with a LoRA adapter, from the first request to a promotion."""

import pytest

from tests.support.adapters import save_adapter
from tests.support.families import FAMILIES
from tests.support.models import save_tiny_chat
from tests.support.servers import QUICK_TINY, UNTUNED, Server, chat_requests

pytestmark = pytest.mark.long


def test_a_hybrid_and_its_adapter_keep_their_texts_once_a_drafter_is_learned(smol, tmp_path):
    settings = FAMILIES["qwen3.5"] | {"tie_word_embeddings": False, "max_position_embeddings": 1024}
    base = save_tiny_chat(
        tmp_path / "base", smol.folder, initializer_range=0.004, gain=300, **settings
    )
    save_adapter(base, tmp_path / "adapter", target_modules=["down_proj"])
    flags = ["--enable-lora", "--lora-modules", f"tuned={tmp_path / 'adapter'}"]
    options = [*QUICK_TINY, UNTUNED, "draft.sources=head"]
    bodies = chat_requests(48)
    learned, unseen = bodies[:40], bodies[40:]
    mixed = [*unseen, *(body | {"model": "tuned"} for body in unseen)]

    with Server(base, tmp_path / "home", *options, *flags) as server:
        assert "tuned" in [each.id for each in server.client.models.list()]
        plain = [server.chat(body, learn=False, speculation=False) for body in mixed]
        assert plain[: len(unseen)] != plain[len(unseen) :], "the adapter changes the text"

        server.chat_at_once(learned)
        server.wait_for_promotion()
        assert server.chat_at_once(mixed, learn=False) == plain
        assert server.status()["speculation"]["accepted"], "the engine drafts with the head"
