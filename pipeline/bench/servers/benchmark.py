"""Lets one server learn, leaves another cold, and times them beside any peers."""

import asyncio
import logging
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path

from conf.errors import UserError, summary
from conf.schema import DEFAULT_TENANT, Config, DraftConfig
from datastore.damaged import read_or_set_aside
from datastore.files import write_document
from datastore.registry.model_registry import Registry
from datastore.traces.store import TraceStore
from pipeline.bench.servers.contestants import WARM_UP, Contestant, DraftloopServer, PeerServer
from pipeline.bench.servers.figures import CellFigures, Report, summarise
from pipeline.bench.servers.report import check_texts, log_to_mlflow, publish
from pipeline.bench.servers.schedule import Cell, cells
from pipeline.bench.servers.timing import time_cell
from pipeline.bench.servers.transformers_peer import assistant_folder, load_peers
from pipeline.bench.workload import servable, unseen
from pipeline.cli.config import describe
from pipeline.launch.cluster import open_cluster, plan_placement
from pipeline.launch.model import OpenedModel, open_model
from pipeline.launch.server import RunningServer, start_server
from pipeline.launch.signals import run_until_signalled
from pipeline.launch.storage import Storage, home_path, open_storage
from pipeline.learning.playback import replay_and_train, with_temperatures
from pipeline.learning.summary import describe_learning
from pipeline.traffic.http_client import connect
from pipeline.traffic.request_log import LoggedRequest, OnSkip, RequestLog
from serving.core.status import ServerStatus

log = logging.getLogger(__name__)

TrainSet = RequestLog | list[LoggedRequest]

PROGRESS_FILE = "bench.json"
PROGRESS_FORMAT = 1
COLD = "cold"
UNTRAINED = "untrained"


def rival_servers(config: Config) -> dict[str, DraftConfig]:
    """Say how each of our other servers drafts. All but the cold one get the learned indexes."""
    rivals = {COLD: config.draft}
    if config.ablations:
        rivals["indexes"] = DraftConfig(("request", "history"))  # as method=suffix
        rivals[UNTRAINED] = config.draft
    return rivals


def with_the_served_kind(model: OpenedModel, status: ServerStatus) -> OpenedModel:
    """Leave the sibling out if a head has replaced it, so that only training makes a difference."""
    kinds = {each["version"]: each["kind"] for each in status["trainer"].get("versions") or ()}
    if kinds.get(status["drafter"]["version"] or 0) != "head":
        return model
    return replace(model, drafter_spec=replace(model.drafter_spec, sibling=None))


@dataclass
class Progress:
    """What a benchmark has finished. It is kept in the home, so that the command can resume."""

    command: str  # its whole config
    status: ServerStatus  # the learned server's, after the learning
    cells: list[CellFigures]

    @classmethod
    def load(cls, path: Path, command: str) -> "Progress | None":
        """Read the progress of an interrupted run, if that had the same config."""
        saved = read_or_set_aside(path.parent, path, PROGRESS_FORMAT) or {}
        if saved.get("command") != command:
            return None
        return cls(command, saved["status"], saved["cells"])

    def save(self, path: Path) -> None:
        write_document(path, PROGRESS_FORMAT, asdict(self))


class ServerBenchmark:
    def __init__(
        self,
        config: Config,
        train_set: TrainSet,
        eval_set: list[LoggedRequest],
        *,
        skip_train: OnSkip,
        skip_eval: OnSkip,
    ) -> None:
        """Check the requests, the peers and the placement, before the minutes of learning."""
        self._config = config
        self._train_set = train_set
        self._eval_set = unseen(eval_set, train_set, skip_eval)
        self._skip_train = skip_train
        self._skip_eval = skip_eval
        urls = [name for name in config.peers if name.startswith(("http://", "https://"))]
        self._peer_urls = list(dict.fromkeys([*urls, *config.warm_peers]))
        self._local_peers = [name for name in dict.fromkeys(config.peers) if name not in urls]
        asyncio.run(self._check_peer_urls())
        self.rivals = rival_servers(config)
        self.plan = plan_placement(config, servers=1 + len(self.rivals))
        self.model = open_model(config)
        for name in self._local_peers:
            assistant_folder(name, self.model)

    async def run(self, storage: Storage, rival_storage: Mapping[str, Storage]) -> Progress:
        """Learn, and then time each cell, leaving out what an interrupted run has done."""
        config = self._config
        progress_path = storage.home.path / PROGRESS_FILE
        progress = Progress.load(progress_path, describe(config))
        async with AsyncExitStack() as stack:
            learned = await stack.enter_async_context(
                start_server(config, self.model, storage, self.plan)
            )
            accepted = servable(self._eval_set, learned.model, self._skip_eval)
            eval_set = [logged for logged, _ in accepted]
            if len(eval_set) < 2:
                raise UserError("eval needs at least two requests that the server accepts")
            await learned.runtime.wait_for_drafter()
            if progress:
                log.info("Resuming: the learning and %d tables are done", len(progress.cells))
            else:
                await self._learn(learned)
                progress = Progress(describe(config), await learned.runtime.status(), [])
                progress.save(progress_path)
            await learned.runtime.stop_trainer()  # nothing learns while the clock runs

            await learned.runtime.save()
            rivals = {}
            for name, own_storage in rival_storage.items():
                if name != COLD and (state := storage.home.read_engine_state()):
                    own_storage.home.write_engine_state(state)
                model = self.model
                if name == UNTRAINED:
                    model = with_the_served_kind(model, progress.status)
                rivals[name] = await self._start_rival(stack, model, self.rivals[name], own_storage)
            contestants = await self._open_contestants(stack, learned, rivals)
            for cell in list(cells(config, eval_set))[len(progress.cells) :]:
                progress.cells.append(await self._measure(contestants, cell))
                progress.save(progress_path)
            # Read again, so that the report shows that the timing added no traces.
            progress.status["traces"] = (await learned.runtime.status())["traces"]
        progress_path.unlink()
        return progress

    async def _check_peer_urls(self) -> None:
        for url in self._peer_urls:
            async with connect(url) as client:
                await PeerServer(url, client).fetch_model_name()

    async def _learn(self, server: RunningServer) -> None:
        if self._train_set:
            count = len(self._train_set)
            # Without their logged replies, as the tuner must meet the drafter.
            requests = (replace(request, reply=None) for request in self._train_set)
            await replay_and_train(server, requests, count, self._config, self._skip_train)

    async def _start_rival(
        self, stack: AsyncExitStack, model: OpenedModel, draft: DraftConfig, storage: Storage
    ) -> RunningServer:
        train = replace(self._config.train, enabled=False)
        config = replace(self._config, draft=draft, train=train)
        plan = replace(self.plan, trainer={})
        server = await stack.enter_async_context(start_server(config, model, storage, plan))
        await server.runtime.stop_trainer()
        return server

    async def _open_contestants(
        self, stack: AsyncExitStack, learned: RunningServer, rivals: Mapping[str, RunningServer]
    ) -> list[Contestant]:
        """Connect to our servers and to the peers, and warm each one up."""
        config = self._config
        to_learned = await stack.enter_async_context(connect(learned.url))
        to = {
            name: await stack.enter_async_context(connect(each.url))
            for name, each in rivals.items()
        }
        contestants: list[Contestant] = [
            DraftloopServer("plain", learned, to_learned, speculation=False),
            DraftloopServer(
                "plain again", rivals[COLD], to[COLD], speculation=False
            ),  # the control
            *(DraftloopServer(name, rivals[name], to[name], speculation=True) for name in rivals),
            DraftloopServer("learned", learned, to_learned, speculation=True),
            *load_peers(self._local_peers, self.model, config.engine.threads),
        ]
        for url in self._peer_urls:
            peer = PeerServer(url, await stack.enter_async_context(connect(url)))
            await peer.fetch_model_name()
            if url in config.warm_peers:
                requests = with_temperatures(self._train_set, config)
                await peer.warm(requests, len(self._train_set), self._skip_train)
            contestants.append(peer)
        for contestant in contestants:
            await contestant.run(WARM_UP)
        return contestants

    async def _measure(self, contestants: list[Contestant], cell: Cell) -> CellFigures:
        return CellFigures(
            clients=cell.clients,
            temperature=cell.temperature,
            repeats=cell.repeats,
            contestants=summarise(await time_cell(contestants, cell, self._skip_eval)),
        )


def benchmark(
    config: Config,
    train_set: TrainSet,
    eval_set: list[LoggedRequest],
    *,
    skip_train: OnSkip,
    skip_eval: OnSkip,
    run_name: str = "bench",
) -> None:
    """Run the benchmark and report it to `config.out`. Fail if any of our texts differed."""
    bench = ServerBenchmark(config, train_set, eval_set, skip_train=skip_train, skip_eval=skip_eval)
    model = bench.model
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="draftloop-bench-")))
        if config.home:
            storage = stack.enter_context(open_storage(config, model, home_path(config, model)))
        else:
            storage = stack.enter_context(_scratch_storage(config, model, scratch / "learned"))
        rival_storage = {
            name: stack.enter_context(_scratch_storage(config, model, scratch / name))
            for name in bench.rivals
        }
        stack.enter_context(open_cluster(config))
        done = run_until_signalled(bench.run(storage, rival_storage))
    print(describe_learning(done.status))
    settings = {
        "draftloop": version("draftloop"),
        "model": config.model,
        "weights": config.weights,
        "backend": done.status["engine"]["backend"],
        "threads": bench.plan.cores,
        "tensor_parallel": config.tensor_parallel,
        "replicas": config.placement.replicas or 1,
        "learned_requests": len(train_set),
        **{f"draft.{key}": value for key, value in asdict(config.draft).items()},
        **{f"train.{key}": value for key, value in asdict(config.train).items()},
    }
    report = Report(name=run_name, settings=settings, cells=done.cells, status=done.status)
    out = Path(str(config.out))
    publish(report, out)
    folder = storage.home.path if config.home else out.parent / "draftloop-runs"
    fingerprint = model.checkpoint.fingerprint
    log_to_mlflow(report, out, config.mlflow, folder=folder, fingerprint=fingerprint)
    check_texts(report)


@contextmanager
def _scratch_storage(config: Config, model: OpenedModel, path: Path) -> Iterator[Storage]:
    """Open a throwaway home.

    In an outside Redis or MLflow, it sees nothing of others' and leaves nothing of its own.
    """
    with open_storage(config, model, path) as storage:
        address = replace(storage.address, scope=f"bench-{uuid.uuid4().hex[:8]}-")
        try:
            yield replace(storage, address=address)
        finally:
            try:
                if config.redis.url:
                    TraceStore(address).erase([DEFAULT_TENANT])
                if config.mlflow.uri:
                    name = address.scope + model.drafter_spec.fingerprint
                    Registry(config.mlflow.uri, path, name).discard()
            except Exception as error:  # the results matter more
                log.warning("What %s stored was not removed: %s", address.scope, summary(error))
