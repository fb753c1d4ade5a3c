"""A request and its response, as they pass from a tap to its learner."""

import json
from typing import NamedTuple

INTAKE_ROUTE = "/intake"


class Exchange(NamedTuple):
    route: str
    tenant: str
    learning: str  # the tenant's mode
    encoding: str  # the response's Content-Encoding
    request: bytes
    response: bytes

    @property
    def size(self) -> int:
        return len(self.request) + len(self.response)

    def encode(self) -> bytes:
        header = json.dumps(
            [self.route, self.tenant, self.learning, self.encoding, len(self.request)]
        )
        return b"".join([header.encode(), b"\n", self.request, self.response])

    @classmethod
    def decode(cls, content: bytes) -> "Exchange":
        header, _, bodies = content.partition(b"\n")
        route, tenant, learning, encoding, split = json.loads(header)
        return cls(route, tenant, learning, encoding, bodies[:split], bodies[split:])
