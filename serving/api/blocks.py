"""Writes a reply as a list of blocks, as the Responses and the Messages APIs both do."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from serving.api.body import Json
from serving.api.chat.reply_parser import Kind, Piece
from serving.api.errors import ApiError
from serving.api.openai.choice import Choice
from serving.core.outputs import RequestOutput


@dataclass
class Block:
    """The reasoning, the text, or one call."""

    kind: Kind
    index: int
    name: str = ""  # of a call's function
    text: str = ""  # for a call, its arguments
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])


class BlockWriter(ABC):
    """Groups one choice's pieces into blocks. A subclass gives each step's server-sent events."""

    def __init__(self, choice: Choice) -> None:
        self.stream = choice.request.stream
        self.choice = choice
        self.blocks: list[Block] = []

    def add(self, output: RequestOutput) -> bytes:
        update = self.choice.add(output)
        events = [*self.start_events()] if update.is_first else []
        for piece in update.pieces:
            events += self._add_piece(piece)
        return self._encode(events) if self.stream else b""

    def end_stream(self, error: ApiError | None) -> bytes:
        if error:
            return self._encode([*self.error_events(error)])
        last = [*self.close_events(self.blocks[-1])] if self.blocks else []
        return self._encode([*last, *self.end_events()])

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def start_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def open_events(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def delta_event(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def close_events(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def end_events(self) -> Iterator[Json]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> Iterator[Json]: ...

    def envelope(self, event: Json) -> Json:
        """Return an event as it is sent."""
        return event

    def _add_piece(self, piece: Piece) -> list[Json]:
        events: list[Json] = []
        last = self.blocks[-1] if self.blocks else None
        goes_on = last and piece.kind != "call" and piece.kind in (last.kind, "arguments")
        if not goes_on:
            self.blocks.append(Block(piece.kind, len(self.blocks)))
        block = self.blocks[-1]
        if piece.kind == "call":
            block.name = piece.text
        if not goes_on:
            events += self.close_events(last) if last else []
            events += self.open_events(block)
        if piece.kind != "call":
            block.text += piece.text
            events.append(self.delta_event(block, piece.text))
        return events

    def _encode(self, events: list[Json]) -> bytes:
        return "".join(
            f"event: {event['type']}\ndata: {json.dumps(event, separators=(',', ':'))}\n\n"
            for event in map(self.envelope, events)
        ).encode()
