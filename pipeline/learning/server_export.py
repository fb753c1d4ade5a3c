"""Makes an export for the server that `format` names, and runs the command that follows one."""

import os
import shlex
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from conf.errors import UserError
from conf.keys import Keyring
from conf.schema import Config
from datastore.home import pending_erasures
from datastore.records import Trace
from datastore.registry.model_registry import Registry, Version
from datastore.traces.store import StoreAddress, TraceStore
from pipeline.launch.model import OpenedModel
from pipeline.learning.row_costs import RowCosts, find_row_costs
from pipeline.paths import export_command
from training.export import for_server
from training.export.folder import manifest_of
from training.export.planning import Estimate
from training.export.replayer import Replayer
from training.export.servers import SERVERS

COMMAND_SECONDS = 600


@dataclass
class ServerExporter:
    config: Config
    model: OpenedModel
    registry: Registry
    address: StoreAddress
    _row_costs: RowCosts | None = None
    _replayer: Replayer = field(default_factory=Replayer)

    def export(
        self,
        out: Path,
        *,
        read_at: Path,
        named: Version | None = None,
        occasion: Version | None = None,
        kind: str | None = None,
    ) -> str:
        """Write the best export to `out`, or that of a `named` version, and describe it.

        `occasion` is the version whose promotion it follows. With `kind`, no other is considered.
        """
        config, drafter_spec = self.config, self.model.drafter_spec
        server = SERVERS[str(config.format)]
        contenders = for_server.find_contenders(drafter_spec, self.registry, server, named)
        contenders = [each for each in contenders if each.kind.name == kind] or contenders
        traffic = for_server.read_traffic(
            TraceStore(self.address),
            drafter_spec,
            config.gate.hold_out,
            self._usable_traces(),
            features=any(each.kind.small is None for each in contenders),
        )
        costs = self._row_costs = self._row_costs or find_row_costs(config, server.row_costs)
        choice = for_server.choose(
            server, contenders, traffic, costs.seconds, self._replayer, with_corpus=config.corpus
        )
        corpus = [*traffic.training, *(each.trace for each in traffic.held_out)]
        corpus = corpus if config.corpus else []
        version = occasion or (choice.contender.version if choice.contender else None)
        arguments = for_server.write_export(
            server,
            choice,
            corpus,
            self.model.served.tokenizer,
            out=out,
            read_at=read_at,
            manifest=manifest_of(self.registry, version),
        )
        relative = ", ".join(f"{each / costs.seconds[0]:.2f}" for each in costs.seconds)
        lines = [
            f"Passes of 1, 2, 3… rows cost {relative} ({costs.source}).",
            f"Estimated for {server.name}, on {len(traffic.held_out)} held-out replies:",
            *_describe(choice.estimates),
        ]
        if choice.estimates[0].speed_up <= 1:
            lines.append("At these costs no drafting is expected to pay.")
        if corpus:
            tenants = ", ".join(sorted({trace.tenant for trace in corpus}))
            lines.append(
                f"{out / server.corpus_file} holds text from {len(corpus)} replies, of the tenants"
                f" {tenants}. No erasure reaches it or its copies, and only you can read it."
            )
        lines += [f"Wrote {out}. Add to the server's command:", f"  {shlex.join(arguments)}"]
        return "\n".join(lines)

    def _usable_traces(self) -> "TraceFilter":
        config = self.config
        keys = Keyring(config.api) if config.api.keys_file else None
        before = time.time() - config.store.seconds
        return TraceFilter(config.tenant, keys, set(pending_erasures(self.address.home)), before)


@dataclass(frozen=True)
class TraceFilter:
    """Selects the named tenant's traces, or else those of the tenants that share, and still do."""

    tenant: str | None
    keys: Keyring | None
    being_erased: set[str]
    expired_before: float

    def __call__(self, trace: Trace) -> bool:
        if trace.tenant in self.being_erased or 0 < trace.finished < self.expired_before:
            return False
        if self.tenant:
            return trace.tenant == self.tenant
        now = self.keys.tenant_named(trace.tenant) if self.keys else None
        return trace.shared and (now is None or now.learning == "shared")


def _describe(estimates: list[Estimate]) -> list[str]:
    """Give a line to the best length of each way to draft."""
    lines: dict[object, str] = {}
    for plan, tokens_per_pass, speed_up in estimates:
        parts = [f"the {plan.kind}, chains of {plan.draft_tokens}"] if plan.kind else []
        if plan.min_confidence:
            parts[0] += f" while {plan.min_confidence:.0%} sure"
        parts += ["the corpus"] if plan.uses_corpus else []
        line = f"  {speed_up:.2f}x, {tokens_per_pass:.2f} tokens a pass: {' and '.join(parts)}"
        lines.setdefault((plan.kind, plan.uses_corpus), line if lines else f"{line} (chosen)")
    return list(lines.values())


def run_export_command(config: Config, folder: Path) -> None:
    """Run `on_export`, if it is set, with the export's path in DRAFTLOOP_EXPORT."""
    command = export_command(config)
    if not command:
        return
    try:
        subprocess.run(
            command,
            env=os.environ | {"DRAFTLOOP_EXPORT": str(folder)},
            stdin=subprocess.DEVNULL,
            timeout=COMMAND_SECONDS,
            check=True,
        )
    except subprocess.CalledProcessError as error:
        raise UserError(
            f"{folder} is written, but on_export ended with {error.returncode}"
        ) from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(
            f"{folder} is written, but on_export failed: {type(error).__name__}"
        ) from None
