"""`draftloop drafters`: reads and moves the registry's aliases, which a running server follows."""

import sqlite3
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conf.errors import UserError, redact
from conf.schema import Config
from datastore.home import MANIFEST, model_of_home, pending_erasures
from datastore.registry.local_versions import read_versions
from datastore.registry.model_registry import (
    BY_HAND,
    PINNED,
    REJECTED,
    RESERVE,
    Registry,
    Version,
    registry_errors,
)
from pipeline.launch.mlflow_ui import show_curves
from pipeline.paths import absolute, default_homes, export_command, output_path

COLUMNS = ("version", "kind", "made", "parent", "traces", "tenants", "tokens a pass", "")
MIN_TABLE_WIDTH = 120


def run(config: Config, action: str) -> None:
    if config.version and action not in ("rollback", "pin", "export", "import"):
        raise UserError(f"drafters {action} takes no version")
    if config.adapter and action != "export":
        raise UserError(f"drafters {action} takes no adapter")
    if config.from_home and action != "import":
        raise UserError(f"drafters {action} takes no from_home")
    try:
        if action == "import":
            _import(config)
        elif action != "list" or not _list_quickly(config):
            ACTIONS[action](*_open_registry(config))
    except UserError:  # without importing MLflow, as the next clause does
        raise
    except registry_errors() as error:
        reason = redact(str(error)).partition("\n")[0]
        raise UserError(f"drafters {action} failed: {reason}") from None


def _open_registry(config: Config) -> tuple[Registry, Config]:
    """Return the drafter's registry, and the config with the home's model if it names none."""
    if config.home:
        home = absolute(config.home)
        model_name, fingerprint = model_of_home(home)
        if config.model == Config.model:  # none was named
            config = replace(config, model=model_name)
    # A home's manifest identifies the default drafter. Any other needs the model to be opened.
    if not config.home or config.draft.model or config.draft.head != "eagle3":
        from pipeline.launch.model import open_model  # these take seconds to import
        from pipeline.launch.storage import home_path

        model = open_model(config, only_learns=True)
        home = home_path(config, model)
        model_of_home(home)  # raises if it is not a home
        fingerprint = model.drafter_spec.fingerprint
    return _registry_of(home, fingerprint, config), config


def _registry_of(home: Path, fingerprint: str, config: Config) -> Registry:
    if not config.mlflow.uri and not (home / "mlflow").is_dir():
        raise UserError(f"home {home} has no registry; give the mlflow.uri that it was served with")
    return Registry(config.mlflow.uri, home, fingerprint)


def _list(registry: Registry, config: Config) -> None:
    _print_versions(registry.versions(), registry.aliases(), config)


def _list_quickly(config: Config) -> bool:
    """List from the home's own database, if the config alone tells which home and drafter."""
    if config.mlflow.uri or config.draft.model or config.draft.head != "eagle3":
        return False
    homes = [absolute(config.home)] if config.home else default_homes(config.model)
    if len(homes) != 1:
        return False
    model_name, fingerprint = model_of_home(homes[0])
    is_as_served = model_name == config.model and config.weights == "checkpoint"
    if config.home or (is_as_served and not config.revision):
        with suppress(sqlite3.Error):  # MLflow then makes or mends it, or says what is wrong
            _print_versions(*read_versions(homes[0], fingerprint), config)
            return True
    return False


def _print_versions(versions: list[Version], aliases: dict[str, int], config: Config) -> None:
    if not versions:
        kind = "version of draft.model" if config.draft.model else "head"
        print(f"No {kind} has been promoted yet.")
        return
    table = Table(*COLUMNS, box=box.SIMPLE_HEAD)
    for version in versions:
        tags = version.tags
        notes = [alias for alias, number in aliases.items() if number == version.number]
        notes += [tags[tag] for tag in (REJECTED, RESERVE) if tag in tags]
        scores = [tags.get("candidate_tokens_per_pass"), tags.get("champion_tokens_per_pass")]
        cells = (
            str(version.number),
            tags.get("kind", "model" if config.draft.model else "head"),
            f"{datetime.fromtimestamp(version.created):%Y-%m-%d %H:%M}",
            tags.get("parent", ""),
            tags.get("traces", ""),
            ", ".join(sorted(version.tenants)),
            " against ".join(f"{float(score):.2f}" for score in scores if score),
            ", ".join(notes),
        )
        table.add_row(*map(Text, cells))
    Console(width=max(Console().width, MIN_TABLE_WIDTH)).print(table)


def _rollback(registry: Registry, config: Config) -> None:
    alias, current = registry.serving()
    if alias == PINNED:
        raise UserError(f"version {current} is pinned; pin another, or unpin it first")
    chosen = _chosen_version(registry, config).number
    if config.version and chosen == current:
        raise UserError(f"version {chosen} is already the champion")
    successor = config.version or registry.previous_version(chosen)
    if current:
        registry.reject(current, BY_HAND, successor)
    else:
        registry.set_champion(successor)
    print(f"Version {successor} is the champion." if successor else "There is now no champion.")


def _pin(registry: Registry, config: Config) -> None:
    number = _chosen_version(registry, config).number
    registry.set_alias(PINNED, number)
    print(f"Version {number} is pinned. Nothing is trained, promoted or rolled back until unpin.")


def _unpin(registry: Registry, config: Config) -> None:
    registry.set_alias(PINNED, None)
    _, champion = registry.serving()
    print("Nothing is pinned." + (f" Version {champion} is the champion." if champion else ""))


def _export(registry: Registry, config: Config) -> None:
    if config.out is None:
        raise UserError("out=DIR is needed: a new or empty folder for the drafter")
    out = output_path(config.out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"out={config.out} exists and is not an empty folder")
    if config.format and config.adapter:
        raise UserError("format takes no adapter; export that without a format")
    export_command(config)
    version = None
    if config.version or not config.format:
        version = _chosen_version(registry, config, prefer_head=True)

    # These take seconds to import, which the checks above need not wait for.
    from pipeline.launch.model import open_model
    from pipeline.launch.storage import home_path, reading_traces
    from pipeline.learning.server_export import ServerExporter, run_export_command
    from training.export.folder import export

    model = open_model(config, only_learns=True)
    if version and not config.format:
        export(model.drafter_spec, registry, version, out, config.adapter)
        print(f"Wrote version {version.number} to {out}")
    else:
        with reading_traces(config, model, home_path(config, model)) as address:
            exporter = ServerExporter(config, model, registry, address)
            print(exporter.export(out, read_at=out, named=version), flush=True)
    run_export_command(config, out)


def _import(config: Config) -> None:
    if config.from_home is None:
        raise UserError("from_home=DIR is needed: the home in which the drafter was learned")
    source_home = absolute(config.from_home)
    source_model = model_of_home(source_home)
    if config.home and config.model == Config.model and (absolute(config.home) / MANIFEST).exists():
        config = replace(config, model=model_of_home(absolute(config.home)).name)

    # These take seconds to import, which the checks above need not wait for.
    from pipeline.launch.model import open_model
    from pipeline.launch.storage import home_path, prepare_home
    from serving.models.draft.drafter import BadDrafterError
    from training.release.transfer import import_version, read_version

    model = open_model(config)
    drafter_spec, home = model.drafter_spec, home_path(config, model)
    source_fingerprint = drafter_spec.fingerprint_for(source_model.fingerprint)
    source = _registry_of(source_home, source_fingerprint, config)
    version = _chosen_version(source, config, prefer_head=drafter_spec.sibling is None)
    if erased := version.tenants & {*pending_erasures(source_home), *pending_erasures(home)}:
        raise UserError(f"version {version.number} learned from {min(erased)}, who is being erased")
    try:
        drafter = read_version(source, version, drafter_spec)
    except BadDrafterError as reason:
        raise UserError(f"version {version.number} does not fit {config.model}: {reason}") from None
    prepare_home(config, model, home)
    registry = Registry(config.mlflow.uri, home, drafter_spec.fingerprint)
    origin = f"version {version.number} of {source.name}"
    number = import_version(registry, drafter, version.tenants, origin).number
    alias, serving = registry.serving()
    note = f", but version {serving} is pinned" if alias == PINNED else ""
    print(f"Imported as version {number} in {home}. It is the champion{note}.")


def _chosen_version(registry: Registry, config: Config, *, prefer_head: bool = False) -> Version:
    """Return the version that the command names, or else the one being served.

    With `prefer_head`, the newest head takes the place of a sibling that was not named.
    """
    number = config.version
    if number is None:
        _, number = registry.serving()
        if prefer_head and (not number or registry.version(number).tags.get("kind") == "sibling"):
            heads = [
                each.number
                for each in registry.versions()
                if each.tags.get("kind", "head") == "head" and REJECTED not in each.tags
            ]
            if number and not heads:
                raise UserError(f"no head has been trained yet; version={number} is the sibling")
            number = max(heads, default=None)
    if number is None:
        raise UserError("no drafter is being served; `draftloop drafters list` shows any others")
    for version in registry.versions():
        if version.number == number:
            return version
    raise UserError(f"there is no version {number}; `draftloop drafters list` shows them")


ACTIONS = {
    "list": _list,
    "rollback": _rollback,
    "pin": _pin,
    "unpin": _unpin,
    "export": _export,
    "curves": show_curves,
}
