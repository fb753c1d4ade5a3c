"""From scripted contestants to the report of `draftloop bench`."""

import asyncio
import json
from collections import Counter

import pytest

from conf.errors import UserError
from pipeline.bench.servers.benchmark import with_the_served_kind
from pipeline.bench.servers.contestants import Contestant
from pipeline.bench.servers.figures import summarise
from pipeline.bench.servers.report import check_texts, publish
from pipeline.bench.servers.schedule import Cell
from pipeline.bench.servers.timing import time_cell
from pipeline.launch.model import OpenedModel
from pipeline.traffic.http_client import RefusedError, TimedReply
from pipeline.traffic.request_log import LoggedRequest
from serving.models.draft.drafter import DrafterSpec

FIGURES = [
    "requests", "tokens_per_second", "first_token_seconds", "total_seconds", "speed_up",
    "throughput", "throughput_gain", "tokens_per_pass", "rows_per_pass", "peak_bytes", "same_text",
    "looping", "ours",
]  # fmt: skip


class Scripted(Contestant):
    """Echoes each prompt as 12 tokens after the first, in passes of one second."""

    def __init__(self, name, passes, ours=True, suffix=""):
        self.name = name
        self._passes = passes
        self._ours = ours
        self._suffix = suffix
        self._counts = Counter()

    async def run(self, request):
        if request.body["prompt"] == "bad":
            raise RefusedError("too long")
        if self._ours:
            self._counts.update(passes=self._passes, tokens=12, drafted=12 - self._passes)
        return TimedReply(request.body["prompt"] + self._suffix, 13, 0.5, self._passes, 12)

    async def counts(self):
        return self._counts.copy()


def report_of(contestants, skipped):
    rounds = [[LoggedRequest(prompt, {"prompt": prompt})] for prompt in ("a", "bad", "b", "c")]
    cell = Cell(clients=1, temperature=0, rounds=rounds, repeats=0)
    results = asyncio.run(time_cell(contestants, cell, lambda where, _: skipped.append(where)))
    figures = {"clients": 1, "temperature": 0, "repeats": 0, "contestants": summarise(results)}
    return {"name": "bench", "settings": {}, "cells": [figures], "status": {"trainer": {}}}


def test_the_report_has_its_keys_ratios_and_files(tmp_path, capsys):
    peer = Scripted("peer", 24, ours=False, suffix="!")
    skipped = []
    report = report_of([Scripted("plain", 12), Scripted("learned", 4), peer], skipped)
    publish(report, tmp_path / "report.json")
    check_texts(report)
    written = json.loads((tmp_path / "report.json").read_text())
    assert list(written) == ["format", "name", "settings", "cells", "status"]
    figures = written["cells"][0]["contestants"]
    assert list(figures["learned"]) == FIGURES
    assert list(figures["peer"]) == [*FIGURES, "plain_lead", "learned_lead"]
    assert figures["learned"]["speed_up"] == pytest.approx({"ratio": 3, "low": 3, "high": 3})
    assert figures["learned"]["tokens_per_pass"] == figures["learned"]["rows_per_pass"] == 3
    assert figures["peer"]["same_text"] == 0
    assert skipped == ["bad"]
    printed = capsys.readouterr().out
    assert "Decoding against peer: plain 2.00 (2.00-2.00), learned 6.00 (6.00-6.00)." in printed
    assert "identical to plain decoding's in all 3 replies" in printed
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")


def test_a_changed_text_of_ours_fails_the_benchmark():
    report = report_of([Scripted("plain", 12), Scripted("learned", 4, suffix="!")], [])
    with pytest.raises(UserError, match="'learned' differed"):
        check_texts(report)


@pytest.mark.parametrize(("version", "keeps_sibling"), [(None, True), (1, True), (2, False)])
def test_the_untrained_server_has_the_kind_of_drafter_that_is_served(tiny, version, keeps_sibling):
    versions = [{"version": 1, "kind": "sibling"}, {"version": 2, "kind": "head"}]
    status = {"drafter": {"version": version}, "trainer": {"versions": versions}}
    model = OpenedModel(DrafterSpec(tiny, sibling=tiny), None, ())
    assert bool(with_the_served_kind(model, status).drafter_spec.sibling) == keeps_sibling
