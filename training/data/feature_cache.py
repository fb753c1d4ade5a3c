"""Finds a trace's features: in the store, or else by having the engine prefill the trace again."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor

from datastore.records import Trace
from datastore.traces.features import Features
from serving.core.outputs import BackgroundOutput
from serving.core.request import Request
from serving.core.sampling_params import SamplingParams

MEMORY_BYTES = 384 << 20
CACHE_SALT = "\0background"  # keeps the trainer's prefixes apart from those of clients

# Waits until the engine has run the requests. One that it cannot run gives None.
RunRequests = Callable[[list[Request]], list[BackgroundOutput | None]]


class FeatureCache:
    """Only the engine writes to the store, so what is computed again is kept in memory."""

    def __init__(self, store: Features, run_requests: RunRequests) -> None:
        self._store = store
        self._run_requests = run_requests
        self._recent: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = 0

    def has(self, trace: Trace) -> bool:
        """Tell whether `get` would be quick."""
        return trace.id in self._recent or self._store.has(trace.id)

    def is_stored(self, trace: Trace) -> bool:
        return self._store.has(trace.id)

    def get(self, trace: Trace) -> Tensor | None:
        if trace.id in self._recent:
            self._recent.move_to_end(trace.id)
            return self._recent[trace.id]
        features = self._store.get(trace.id)
        if features is not None:
            return features
        prefill = background_request(f"features-{trace.id}", trace, trace.tokens[:-1])
        (output,) = self._run_requests([prefill])
        if output is None:
            return None
        self.put(trace, output.features)
        return output.features

    def put(self, trace: Trace, features: Tensor) -> None:
        self._recent[trace.id] = features
        self._bytes += features.nbytes
        while self._bytes > MEMORY_BYTES:
            self._bytes -= self._recent.popitem(last=False)[1].nbytes

    def forget(self, trace: Trace) -> None:
        if trace.id in self._recent:
            self._bytes -= self._recent.pop(trace.id).nbytes


def background_request(
    request_id: str, origin: Trace, prompt: list[int], sampling: SamplingParams | None = None
) -> Request:
    """Make a request for the tenant of a trace. Without `sampling`, it only prefills."""
    sampling = sampling or SamplingParams(max_tokens=1)
    return Request(
        request_id, prompt, sampling, tenant=origin.tenant, cache_salt=CACHE_SALT, lora=origin.lora
    )
