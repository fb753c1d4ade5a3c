"""The files that the drafters' benchmarks keep between runs: traces, and a trained drafter."""

import pickle
from pathlib import Path
from typing import NamedTuple

from conf.errors import UserError
from conf.schema import StoreConfig
from datastore.records import Trace
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.bench.model import PLAIN, BenchModel
from pipeline.bench.workload import read_bodies
from serving.models.draft.drafter import DrafterWeights
from training.data.example import Example


def recorded_examples(model: BenchModel, cache: Path, file: str, count: int) -> list[Example]:
    """Return the target's greedy traces of a file's first requests, in the order of their ends.

    They are kept under `cache`, and only those that it lacks are generated.
    """
    bodies = read_bodies(file, count)
    fingerprint = model.checkpoint.fingerprint
    folder = cache / fingerprint / Path(file).stem
    folder.mkdir(parents=True, exist_ok=True)
    store = TraceStore(StoreAddress(folder, None, fingerprint, StoreConfig()))
    missing = bodies[store.traces.size()[0] :]
    if missing:
        model.llm(PLAIN, on_trace=store.add).run(*model.requests(missing, temperature=0))
    examples = []
    for _, trace in store.read(None, count):
        example = Example.of(trace, store.features.get(trace.id))
        if example is None:
            raise UserError(f"{folder} has lost the features of a trace; use fewer requests")
        examples.append(example)
    return examples


class SavedDrafter(NamedTuple):
    """A trained drafter, with the traces that it learned from."""

    weights: DrafterWeights | None  # None if the gate promoted nothing
    traces: list[Trace]

    def save(self, path: Path) -> None:
        path.write_bytes(pickle.dumps(tuple(self)))

    @classmethod
    def load(cls, path: Path) -> "SavedDrafter":
        try:
            with path.open("rb") as file:
                return cls(*_Unpickler(file).load())
        except (OSError, EOFError, TypeError, pickle.UnpicklingError) as error:
            raise UserError(f"{path} is not a drafter that `learning` saved: {error}") from None


class _Unpickler(pickle.Unpickler):
    """Builds only a saved drafter's own classes, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> type:
        if name in ("DrafterWeights", "Drafter"):  # the second is its name in release 0.1
            return DrafterWeights
        if name == "Trace":
            return Trace
        raise pickle.UnpicklingError(f"it holds a {module}.{name}")
