"""`draftloop drafters`: reads and moves the registry's aliases, which a running server follows."""

from dataclasses import replace
from datetime import datetime

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conf.errors import UserError, redact
from conf.schema import Config
from datastore.home import model_of_home
from datastore.registry.model_registry import PINNED, REJECTED, Registry, Version, registry_errors
from pipeline.paths import absolute, output_path


def run(config: Config, action: str) -> None:
    if action not in ("rollback", "pin", "export") and config.version:
        raise UserError(f"drafters {action} takes no version")
    if action != "export" and config.adapter:
        raise UserError(f"drafters {action} takes no adapter")
    home = absolute(config.home) if config.home else None
    if home:
        model, fingerprint = model_of_home(home)
        config = replace(config, model=model) if config.model == Config.model else config
    if not home or config.draft.model or config.draft.head != "eagle3":
        from pipeline.launch.model import open_model
        from pipeline.launch.storage import home_path

        opened = open_model(config)
        model_of_home(home := home_path(config, opened))
        fingerprint = opened.drafter_spec.fingerprint
    if not config.mlflow.uri and not (home / "mlflow").is_dir():
        raise UserError(f"home {home} has no registry; give the mlflow.uri that it was served with")
    actions = {
        "list": _list,
        "rollback": _rollback,
        "pin": _pin,
        "unpin": _unpin,
        "export": _export,
    }
    try:
        actions[action](Registry(config.mlflow.uri, home, fingerprint), config)
    except registry_errors() as error:
        reason = redact(str(error)).partition("\n")[0]
        raise UserError(f"drafters {action} failed: {reason}") from None


def _chosen(registry: Registry, config: Config) -> Version:
    """The version that the command names, or else the one being served."""
    number = config.version or registry.serving()[1]
    if number is None:
        raise UserError("no drafter is being served; `draftloop drafters list` shows any others")
    versions = {version.number: version for version in registry.versions()}
    if number not in versions:
        raise UserError(f"there is no version {number}; `draftloop drafters list` shows them")
    return versions[number]


def _list(registry: Registry, config: Config) -> None:
    aliases, versions = registry.aliases(), registry.versions()
    if not versions:
        kind = "version of draft.model" if config.draft.model else "head"
        print(f"No {kind} has been promoted yet.")
        return
    table = Table(
        "version", "made", "parent", "traces", "tenants", "tokens a pass", "", box=box.SIMPLE_HEAD
    )
    for version in versions:
        tags = version.tags
        notes = [alias for alias, number in aliases.items() if number == version.number]
        scores = [tags.get(f"{side}_tokens_per_pass") for side in ("candidate", "champion")]
        cells = (
            str(version.number),
            f"{datetime.fromtimestamp(version.created):%Y-%m-%d %H:%M}",
            tags.get("parent", ""),
            tags.get("traces", ""),
            ", ".join(sorted(version.tenants)),
            " against ".join(f"{float(score):.2f}" for score in scores if score),
            ", ".join(filter(None, [*notes, tags.get(REJECTED)])),
        )
        table.add_row(*map(Text, cells))
    Console(width=max(Console().width, 120)).print(table)


def _rollback(registry: Registry, config: Config) -> None:
    alias, current = registry.serving()
    if alias == PINNED:
        raise UserError(f"version {current} is pinned; pin another, or unpin it first")
    chosen = _chosen(registry, config).number
    if config.version and chosen == current:
        raise UserError(f"version {chosen} is already the champion")
    successor = config.version or registry.previous_version(chosen)
    if current:
        registry.reject(current, "rolled back by hand", successor)
    else:
        registry.set_champion(successor)
    print(f"Version {successor} is the champion." if successor else "There is now no champion.")


def _pin(registry: Registry, config: Config) -> None:
    registry.set_alias(PINNED, number := _chosen(registry, config).number)
    print(f"Version {number} is pinned. Nothing is trained, promoted or rolled back until unpin.")


def _unpin(registry: Registry, _: Config) -> None:
    registry.set_alias(PINNED, None)
    champion = registry.serving()[1]
    print("Nothing is pinned." + (f" Version {champion} is the champion." if champion else ""))


def _export(registry: Registry, config: Config) -> None:
    if config.out is None:
        raise UserError("out=DIR is needed: a new or empty folder for the drafter")
    out = output_path(config.out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"out={config.out} exists and is not an empty folder")
    version = _chosen(registry, config)
    from pipeline.launch.model import open_model
    from training.recipes.base import build_recipe
    from training.release.export import export

    recipe = build_recipe(open_model(config).drafter_spec, config.train)
    export(recipe, registry, version, out, config.adapter)
    print(f"Wrote version {version.number} to {out}")
