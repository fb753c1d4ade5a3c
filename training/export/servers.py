"""What each other server can run, what its passes cost, and the arguments that start it."""

import json
from dataclasses import dataclass
from pathlib import Path

DRAFTER_FILE = "drafter.gguf"
SGLANG_CORPUS_TOKENS = 8  # in a draft


@dataclass(frozen=True)
class Plan:
    """How a server is to draft."""

    kind: str | None  # of the drafter, as `DrafterSpec.name`, or None for the corpus alone
    draft_tokens: int  # of the drafter's chain
    uses_corpus: bool
    min_confidence: float = 0  # the chain ends before a token that the drafter finds less likely


@dataclass(frozen=True)
class Server:
    name: str
    row_costs: tuple[float, ...]  # of passes with 1, 2, 3… rows, unless they are given or measured
    drafter_bits: float  # of a weight, in the export
    corpus_file: str = ""
    mixes_corpus: bool = False  # it can use the corpus and a drafter together
    stops_when_unsure: bool = False  # it can end a chain by the drafter's confidence


GPU_ROW_COSTS = tuple(1 + 0.02 * rows for rows in range(9))
CPU_ROW_COSTS = (1.0, 1.56, 1.71, 1.83, 2.15, 2.25, 2.55, 2.86, 3.02)  # llama.cpp, F16, on Zen 4
SERVERS = {
    "llama.cpp": Server(
        "llama.cpp", CPU_ROW_COSTS, 5.5, "ngrams.bin", mixes_corpus=True, stops_when_unsure=True
    ),
    "vllm": Server("vllm", GPU_ROW_COSTS, 16),
    "sglang": Server("sglang", GPU_ROW_COSTS, 16, "corpus.jsonl"),
}


def arguments(server: Server, plan: Plan, folder: Path) -> list[str]:
    """Return what to add to the server's command line, for an export that is read at `folder`."""
    if server.name == "llama.cpp":
        return _llama_cpp_arguments(plan, folder, folder / server.corpus_file)
    if server.name == "sglang":
        return _sglang_arguments(plan, folder, folder / server.corpus_file)
    config = {
        "method": "eagle3" if plan.kind == "head" else "draft_model",
        "model": str(folder),
        "num_speculative_tokens": plan.draft_tokens,
    }
    return ["--speculative-config", json.dumps(config)]


def _llama_cpp_arguments(plan: Plan, folder: Path, corpus: Path) -> list[str]:
    types, rest = [], []
    if plan.uses_corpus:
        types.append("ngram-cache")
        rest += ["--lookup-cache-dynamic", str(corpus)]
    if plan.kind:
        types.append("draft-eagle3" if plan.kind == "head" else "draft-simple")
        rest += ["--spec-draft-model", str(folder / DRAFTER_FILE)]
        rest += ["--spec-draft-n-max", str(plan.draft_tokens)]
    if plan.min_confidence:
        rest += ["--spec-draft-p-min", str(plan.min_confidence)]
    return ["--spec-type", ",".join(types), *rest]


def _sglang_arguments(plan: Plan, folder: Path, corpus: Path) -> list[str]:
    options: dict[str, object]
    if plan.kind:
        options = {
            "algorithm": "EAGLE3" if plan.kind == "head" else "STANDALONE",
            "draft-model-path": folder,
            "num-steps": plan.draft_tokens,
            "eagle-topk": 1,
            "num-draft-tokens": plan.draft_tokens + 1,
        }
    else:
        options = {
            "algorithm": "NGRAM",
            "num-draft-tokens": SGLANG_CORPUS_TOKENS + 1,
            "ngram-external-corpus-path": corpus,
            "ngram-external-sam-budget": SGLANG_CORPUS_TOKENS // 2,
        }
    return [
        word for name, value in options.items() for word in (f"--speculative-{name}", str(value))
    ]
