"""A tokenized request, as the engine receives it."""

from dataclasses import dataclass

from conf.schema import DEFAULT_TENANT
from datastore.records import scope_of
from serving.core.sampling_params import SamplingParams


@dataclass(frozen=True)
class Request:
    id: str
    prompt: list[int]
    sampling: SamplingParams
    stream: bool = False
    speculate: bool = True
    learn: bool = True  # it may be traced, and proposers may learn from it
    tenant: str = DEFAULT_TENANT
    shared: bool = True  # the drafter that all tenants use may learn from it
    conversation: int = 0  # equal for all turns and repeats of one conversation
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    continues_prompt: bool = False  # the reply's text runs on from the prompt's, spaces and all
    prediction: tuple[int, ...] = ()  # what the client expects of the reply
    priority: int = 0  # among its tenant's requests, a lower one goes earlier
    background: bool = False  # the trainer's own: it gives way to all others, and is not counted
    lora: str = ""  # the fingerprint of its LoRA adapter, if any
    # A reply that was written elsewhere. It is prefilled and learned from, not generated.
    logged_reply: tuple[int, ...] = ()
    trusts_reply: bool = False  # otherwise the request ends as "unlikely" if the target finds it so

    @property
    def scope(self) -> str:
        return scope_of(self.tenant, self.lora)
