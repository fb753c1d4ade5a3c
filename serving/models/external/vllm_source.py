"""Gets a target's features from a vLLM server that runs the method `extract_hidden_states`."""

import fcntl
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import httpx
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from conf.errors import UserError, redact
from conf.schema import server_root
from serving.core.batch import TextOwner
from serving.models.spec import ModelSpec

TIMEOUT_SECONDS = 100


class VllmSource:
    """Has the server prefill each whole text, and then reads and deletes the file that it wrote.

    So that server's `shared_storage_path` must have the same path on this machine.
    """

    def __init__(self, url: str, spec: ModelSpec) -> None:
        self._spec = spec
        self._name = redact(url)
        self._client = httpx.Client(
            base_url=server_root(url), timeout=TIMEOUT_SECONDS, trust_env=False
        )
        self._texts: WeakKeyDictionary[TextOwner, Tensor] = WeakKeyDictionary()
        self._fetch([1, 2, 3])  # so that a mistake shows now

    def features(self, owner: TextOwner, start: int, end: int) -> Tensor:
        if len(self._texts.get(owner, ())) < end:
            self._texts[owner] = self._fetch(owner.tokens)
        return self._texts[owner][start:end].float()

    def _fetch(self, tokens: list[int]) -> Tensor:
        try:
            response = self._client.post(
                "/v1/completions", json={"prompt": tokens, "max_tokens": 1}
            )
            path = Path(
                response.raise_for_status().json()["kv_transfer_params"]["hidden_states_path"]
            )
        except httpx.HTTPError as error:
            raise UserError(redact(f"features: {self._name} failed: {error}")) from None
        except (ValueError, LookupError, TypeError):
            raise UserError(f"features: {self._name} saves no hidden states") from None
        states = self._take_file(path, tokens)
        layers = [*self._spec.aux_layers, self._spec.num_layers]
        if states.shape != (len(tokens), len(layers), self._spec.hidden_size):
            raise UserError(
                f"features: {self._name} saved states of the shape {tuple(states.shape)}; it must"
                f" serve this model, with eagle_aux_hidden_state_layer_ids={layers}"
            )
        return states.flatten(1)

    def _take_file(self, path: Path, tokens: list[int]) -> Tensor:
        """Read the states of these tokens. The file is deleted only if it does hold them."""
        lock = Path(f"{path}.lock")
        try:
            with suppress(FileNotFoundError), lock.open() as held:  # until it has been written
                fcntl.flock(held, fcntl.LOCK_SH)
            tensors = load_file(path)
            if tensors["token_ids"].tolist() != tokens:
                raise UserError(f"features: {path} holds the states of another text")
            path.unlink()
            lock.unlink(missing_ok=True)
            return tensors["hidden_states"]
        except (OSError, SafetensorError, KeyError) as error:
            raise UserError(
                f"features: cannot read and delete {path}, which {self._name} wrote: {error}"
            ) from None
