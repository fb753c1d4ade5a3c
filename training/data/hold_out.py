"""Splits the traffic into a train set and a held-out set."""

import zlib
from array import array
from collections import OrderedDict

from datastore.records import Trace

MAX_PROMPTS = 8  # different ones that count as a single conversation
MAX_CONVERSATIONS = 65536  # remembered


def is_held_out(conversation: int, share: float) -> bool:
    """Split by conversation, so that a repeated prompt or later turn cannot leak into the gate."""
    return zlib.crc32(str(conversation).encode()) < share * 2**32


class ConversationSplitter:
    """Divides up a conversation that is too large to be one.

    Few-shot prompts and agents' runs share their first user message, which is what names a
    conversation. Past its first few prompts, each further one counts as a conversation of its own.
    So a repeated prompt still stays on one side, and no held-out reply is trained on.
    """

    def __init__(self) -> None:
        self._prompts: OrderedDict[int, set[int]] = OrderedDict()

    def conversation_of(self, trace: Trace) -> int:
        prompt = zlib.crc32(array("i", trace.prompt))
        known = self._prompts.setdefault(trace.conversation, set())
        self._prompts.move_to_end(trace.conversation)
        if len(self._prompts) > MAX_CONVERSATIONS:
            self._prompts.popitem(last=False)
        if len(known) < MAX_PROMPTS:
            known.add(prompt)
        return trace.conversation if prompt in known else trace.conversation ^ prompt
