import sqlite3
from contextlib import closing

import pytest

from conf.errors import UserError
from datastore.home import open_home
from datastore.registry.local_versions import read_versions
from datastore.registry.model_registry import Registry
from tests.support.training import with_empty_registry


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "lock"}


def assert_refused(folder, message, fingerprint="f1"):
    before = contents(folder)
    with pytest.raises(UserError, match=message), open_home(folder, "second", fingerprint, "redis"):
        pass
    assert contents(folder) == before


def test_a_home_remembers_its_store_and_its_state(tmp_path):
    with open_home(tmp_path, "first", "f1", "sqlite") as home:
        home.write_engine_state({"tuner": 1})
    with open_home(tmp_path, "renamed", "f1", "redis") as home:
        assert (home.store, home.read_engine_state()) == ("sqlite", {"tuner": 1})


def test_a_home_that_cannot_be_used_is_left_as_it_was(tmp_path):
    with open_home(tmp_path, "first", "f1", "redis"):
        assert_refused(tmp_path, "in use")
    assert_refused(tmp_path, r"another model \(first", "f2")
    (tmp_path / "engine.json").write_text('{"format": 2}')
    assert_refused(tmp_path, "engine.json has format 2")
    (tmp_path / "home.json").write_text("{")
    assert_refused(tmp_path, "home.json is damaged")
    (tmp_path / "home.json").unlink()
    assert_refused(tmp_path, "holds other files")


@pytest.mark.long
def test_the_registry_keeps_its_champion_when_its_home_moves(tmp_path):
    home = tmp_path / "Données (mai) 100%?#"
    home.mkdir()
    registry = Registry(None, home, "f1")
    run = registry.start_run("head", {"rate": 0.1})
    first = registry.register(run, 10, b"one", {"target": "f1"})
    assert registry.serving() == ("champion", None)
    registry.set_alias("champion", first.number)
    registry.register(run, 20, b"two", {"target": "f1"})
    assert Registry(None, home, "f1")._experiment == registry._experiment
    assert [path.name for path in tmp_path.iterdir()] == [home.name]
    moved = Registry(None, home.rename(tmp_path / "moved"), "f1")
    assert (moved.serving().number, moved.weights(moved.version(1))) == (1, b"one")
    run = moved.start_run("head", {})
    assert moved.weights(moved.register(run, 30, b"three", {})) == b"three"
    assert not home.exists()


@pytest.mark.long
def test_a_registry_from_an_earlier_mlflow_is_migrated(tmp_path):
    old = with_empty_registry(tmp_path / "old")
    registry = Registry(None, old, "f1")
    registry.set_champion(registry.register(registry.start_run("head", {}), 1, b"one", {}).number)
    from alembic.command import downgrade
    from mlflow.store.db.utils import _get_alembic_config

    downgrade(_get_alembic_config(f"sqlite:///{old}/mlflow/mlflow.db"), "-2")

    def stamp_as_another_mlflows(script=""):
        with closing(sqlite3.connect(next(tmp_path.rglob("mlflow.db")))) as database:
            database.executescript(f"PRAGMA user_version = 1; {script}")

    stamp_as_another_mlflows()
    later = Registry(None, old.rename(tmp_path / "new"), "f1")
    assert (later.serving().number, later.weights(later.version(1))) == (1, b"one")
    assert later.register(later.start_run("head", {}), 2, b"two", {}).number == 2
    stamp_as_another_mlflows("UPDATE alembic_version SET version_num = 'unknown'")
    with pytest.raises(UserError, match="needs a later MLflow"):
        Registry(None, tmp_path / "new", "f1")
    assert later.weights(later.version(2)) == b"two"
    assert not list(tmp_path.rglob("new-*"))


def test_with_a_bare_database_the_heads_stay_under_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{with_empty_registry(tmp_path / 'outside')}/mlflow/mlflow.db"
    registry = Registry(uri, tmp_path / "home", "f1")
    registry.register(registry.start_run("head", {}), 1, b"one", {})
    assert len(list((tmp_path / "home").rglob("model.safetensors"))) == 1
    elsewhere = Registry(uri, tmp_path / "other", "f1")
    assert elsewhere.weights(elsewhere.version(1)) == b"one"


def test_pruning_spares_the_newest_the_aliased_and_the_way_back(tmp_path):
    registry = Registry(None, with_empty_registry(tmp_path), "f1")
    run = registry.start_run("head", {})
    for number in range(1, 9):
        registry.register(run, number, b"head", {"parent": number - 1})
    registry.set_alias("champion", 5)
    registry.set_alias("mine", 1)
    registry.prune(keep=2)
    assert [version.number for version in registry.versions()] == [1, 4, 5, 7, 8]
    assert len(list(tmp_path.rglob("model.safetensors"))) == 5
    registry.reject(7, "bad", 1)
    assert registry.previous_version(8) == 5
    assert registry.previous_version(1) is None
    assert registry.serving().number == 5
    assert read_versions(tmp_path, "f1") == (registry.versions(), registry.aliases())


def test_mlflow_names_the_target_and_links_to_the_curves(tmp_path):
    registry = Registry(None, with_empty_registry(tmp_path), "f1", target_name="org/model")
    assert registry.curves_page() is None
    run = registry.start_run("drafter", {})
    registry.register(run, 1, b"head", {})
    experiment = registry._client.get_experiment_by_name("draftloop-f1")
    model = registry._client.get_registered_model("draftloop-f1")
    assert experiment.tags["target_model"] == model.tags["target_model"] == "org/model"
    assert "org/model" in model.description == experiment.tags["mlflow.note.content"]
    assert f"/experiments/{experiment.experiment_id}/runs/{run}/" in registry.curves_page()
