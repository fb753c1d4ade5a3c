"""Cuts, zeroes or deletes each file of a learned home in turn, and starts a server on it.

    python -m pipeline.bench.system.file_faults --seed 1

The server must give the same text, and go on to train. Of the files in one folder that differ only
in their names, such as features, one stands for all.
"""

import random
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from conf.errors import UserError
from datastore import damaged
from datastore.home import MANIFEST
from pipeline.bench.cli import BenchmarkParser, at_least, run_as_script
from pipeline.bench.system.server_process import ServerProcess
from pipeline.traffic.demo_workload import demo_workload

DEFAULTS = (
    "model=HuggingFaceTB/SmolLM2-135M-Instruct",
    # So that a few requests earn a round of training, and any gain a version.
    "train.min_traces=12",
    "train.epochs=16",
    "train.round_steps=32",
    "train.vocabulary=512",
    "train.share=1",
    "gate.hold_out=0.25",
    "gate.confidence=0.5",
)
DAMAGES = ("cut", "zero", "delete")
REQUESTS = 28


def run(settings: Sequence[str], seed: int, rounds: int | None) -> None:
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory(prefix="draftloop-bench-") as folder:
        sound, home = Path(folder, "sound"), Path(folder, "home")
        with ServerProcess(settings, home=home) as server:
            texts = _serve_and_train(server)
            server.wait_until(lambda: bool(server.status()["drafter"]["version"]), "a promotion")
        home.rename(sound)
        files = _kinds_of_file(sound, rng)
        # With a number of rounds, each damages its share of the files at once.
        groups = [files[i::rounds] for i in range(rounds)] if rounds else [[each] for each in files]
        for group in groups:
            shutil.copytree(sound, home)
            for file in group:
                print(_damage(home / file, rng), file)
            with ServerProcess(settings, home=home) as server:
                if _serve_and_train(server) != texts:
                    raise UserError("the text has changed")
            set_aside = sorted(path.name for path in home.glob(f"{damaged.FOLDER}/*/*"))
            print(f"  the same text, and learning resumed; set aside: {set_aside}", flush=True)
            shutil.rmtree(home)


def _serve_and_train(server: ServerProcess) -> list[str]:
    """Send the requests, wait until they have been trained on, and return the replies."""
    server.wait_until_ready()
    steps = server.status()["trainer"]["steps"] or 0
    texts = []
    for request in demo_workload(REQUESTS, 0)[0]:
        body = request.body | {"max_tokens": 16, "temperature": 0}
        reply = server.http.post(request.route, json=body).raise_for_status()
        texts.append(reply.json()["choices"][0]["message"]["content"])

    def has_learned() -> bool:
        status = server.status()
        return (status["trainer"]["steps"] or 0) > steps and not any(status["parts"].values())

    server.wait_until(has_learned, "learning")
    return texts


def _kinds_of_file(home: Path, rng: random.Random) -> list[Path]:
    """List a home's files in a random order, but for home.json, without which it is refused."""
    files = sorted(path.relative_to(home) for path in home.rglob("*") if path.is_file())
    rng.shuffle(files)
    kinds = {"features" if file.parts[0] == "features" else file: file for file in files}
    return [file for file in kinds.values() if file.name != MANIFEST]


def _damage(file: Path, rng: random.Random) -> str:
    """Delete a file, or cut it or zero it from a random place on. Return which."""
    how = rng.choice(DAMAGES)
    content = file.read_bytes()
    kept = content[: rng.randrange(len(content) or 1)]
    if how == "delete":
        file.unlink()
    else:
        file.write_bytes(kept if how == "cut" else kept.ljust(len(content), b"\0"))
    return how


def main(argv: Sequence[str] | None = None) -> None:
    parser = BenchmarkParser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=at_least(1), help="share the files among so many starts")
    options, settings, _ = parser.parse_with_config(argv, DEFAULTS)
    run(settings, options.seed, options.rounds)


if __name__ == "__main__":
    run_as_script(main)
