"""Looks up the responses in a batch's output file, which has them in any order."""

import json
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conf.errors import UserError
from pipeline.traffic.log_reader import read_records


class BatchOutput:
    """Keeps them in a temporary database, so that memory stays bounded."""

    def __init__(self, name: str, on_skip: Callable[[str, object], None]) -> None:
        path = Path(name).expanduser()
        if not path.is_file():
            raise UserError(f"batch_output: {name} is not a file")
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE bodies (id TEXT PRIMARY KEY, body TEXT)")
        for where, value, error in read_records(path):
            if isinstance(value, dict) and "custom_id" in value and "body" not in value:
                row = json.dumps(value["custom_id"]), json.dumps(_body(value))
                self._database.execute("REPLACE INTO bodies VALUES (?, ?)", row)
            else:
                on_skip(f"{where} of {path.name}, the output", error or "it is no batch's response")
        if not self._database.total_changes:
            raise UserError(f"batch_output: {name} holds no response with a custom_id")

    def response_to(self, record: object) -> Any:
        custom_id = record.get("custom_id") if isinstance(record, dict) else None
        query = "SELECT body FROM bodies WHERE id = ?"
        row = self._database.execute(query, [json.dumps(custom_id)]).fetchone()
        return json.loads(row[0]) if row else None


def _body(entry: dict[str, Any]) -> Any:
    """Return the body of OpenAI's `response`, or the message of Anthropic's `result`."""
    for key, inner in (("response", "body"), ("result", "message")):
        if isinstance(entry.get(key), dict):
            return entry[key].get(inner)
    return None
