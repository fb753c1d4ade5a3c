"""Each folder here holds what a release offered and stored. Never edit one: add a migration."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args, get_type_hints
from unittest import mock

import pytest
import torch

from conf import schema
from conf.schema import StoreConfig, TrainConfig
from datastore.home import open_home
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.cli import entrypoint, flags
from pipeline.cli.config import DEFAULTS, GROUPS
from pipeline.traffic.log_cursor import LogCursor
from pipeline.traffic.request_log import RequestLog
from serving.api.admin import metrics
from serving.api.admin.routes import Admin
from serving.api.app import create_app
from serving.api.openai.protocol import BODIES
from serving.models.draft.drafter import INTEGER_TENSORS, DrafterSpec, DrafterWeights
from tests.support.engines import CheckedLLM, ask
from training.budget import TrainingBudget
from training.checkpoint import CheckpointManager
from training.state_store import TrainerStateStore

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/surface.json"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def choices(hint):
    return [hint] if isinstance(hint, str) else [c for h in get_args(hint) for c in choices(h)]


def surface():
    parts = [mock.Mock() for _ in range(3)]
    app = create_app(*parts, Admin(parts[0], "", parts[2]))
    sections = {"": schema.Config} | {
        f"{name}.": hint
        for name, hint in get_type_hints(schema.Config).items()
        if hasattr(hint, "__dataclass_fields__")
    }
    return {
        "commands": {*entrypoint.COMMANDS, *entrypoint.DRAFTERS_ACTIONS},
        "keys": set(DEFAULTS),
        "choices": {
            *(f"{group}={name}" for group, names in GROUPS.items() for name in names),
            *(
                f"{prefix}{key}={choice}"
                for prefix, section in sections.items()
                for key, hint in get_type_hints(section).items()
                for choice in choices(hint)
            ),
        },
        "flags": {*flags.SHORT, *flags.RENAMED, *flags.WITHOUT_EFFECT},
        "routes": {f"{v} {path}" for path, verbs in app.openapi()["paths"].items() for v in verbs},
        "fields": {
            f"{body.model_config['title']}.{name}" for body in BODIES for name in body.model_fields
        },
        "metrics": {*metrics.COUNTERS, *metrics.GAUGES, *metrics.BREAKDOWNS},
    }


def test_all_that_it_offered_is_still_offered(release):
    now = surface()
    for kind, names in json.loads((release / "surface.json").read_text()).items():
        assert set(names) <= now[kind]


def test_its_home_opens_whole(release, tiny, tmp_path):
    path = shutil.copytree(release / "home", tmp_path / "home")
    with closing(sqlite3.connect(path / "traces.db")) as database:
        database.executescript((release / "traces.sql").read_text())
    (tmp_path / "log").write_text('{"prompt": "One"}\n')
    with open_home(path, "tiny", "f1", "redis") as home:
        store = TraceStore(StoreAddress(path, None, "f1", StoreConfig()))
        ((_, trace),) = store.read(None)
        assert trace.prompt == [5, 9, 5, 9] and store.features.get(trace.id).tolist() == [[1, 1]]

        (llm := CheckedLLM(tiny)).core.restore(state := home.read_engine_state())
        assert json.loads(json.dumps(llm.core.state())) == state and all(
            state[part] for part in ("history", "table", "tuner")
        )
        llm.run(ask([5, 9], 4))

        state_store = TrainerStateStore(path, "f1")
        assert TrainingBudget(state_store, TrainConfig()).progress.steps == 1
        weights, steps, tenants = CheckpointManager(state_store, TrainConfig()).load(3)
        assert (weights["trained"]["w"].tolist(), steps, tenants) == ([1, 1], 7, ["default"])
        assert home.read_erasures() == ["legal"]
        assert LogCursor(home.log_cursors, RequestLog("", str(tmp_path / "log"), None)).played == 1


def test_its_drafters_still_fit(release, tiny):
    for kind, shapes in json.loads((release / "drafters.json").read_text()).items():
        drafter_spec = DrafterSpec(tiny, tiny) if kind == "small" else DrafterSpec(tiny, head=kind)
        tensors = {
            name: torch.zeros(
                shape, dtype=torch.int64 if name in INTEGER_TENSORS else torch.bfloat16
            )
            for name, shape in shapes.items()
        }
        weights = DrafterWeights.of(tensors, "").weights
        assert (
            drafter_spec.open(DrafterWeights(weights, drafter_spec.fingerprint, 1, 1)).keys()
            == shapes.keys()
        )
