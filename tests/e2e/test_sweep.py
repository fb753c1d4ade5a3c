import json

import pytest

from conf.errors import UserError
from datastore.registry.model_registry import Registry
from datastore.traces.redis_server import private_redis
from datastore.traces.redis_stream import connect
from pipeline.commands.sweep import configs
from pipeline.traffic.demo_workload import demo_workload
from tests.support.servers import QUICK, draftloop, write


def test_every_combination_is_a_run_of_one_experiment():
    overrides = ["method=auto,suffix", "draft.max_rows=range(4,9,4)", "clients=[1,4]"]
    runs = configs([*overrides, "eval=Données (mai).json", "mlflow.uri=http://h/?a=b&c"])
    assert [name for name, _ in runs] == [
        f"method={method} draft.max_rows={rows}" for method in ("auto", "suffix") for rows in (4, 8)
    ]
    last = runs[-1][1]
    assert (last.draft.max_rows, last.train.enabled, last.clients) == (8, False, (1, 4))
    assert (last.eval, last.out) == ("Données (mai).json", "report-3.json")
    assert len({config.mlflow for _, config in runs}) == 1 and last.mlflow.experiment
    assert [c.clients for _, c in configs(["clients=[1,2],[4]"])] == [(1, 2), (4,)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["draft.max_rows=4,0"], "draft.max_rows=0"),
        (["draft.confidence=interval(0,1)"], "needs a list"),
        (["method=auto,suffix", "home=h", "learn=f"], "give home or learn"),
    ],
)
def test_a_bad_sweep_is_refused_before_its_first_run(overrides, message):
    with pytest.raises(UserError, match=message):
        configs(overrides)


@pytest.mark.long
def test_a_sweep_leaves_only_its_results_in_outside_services(parrot, tmp_path):
    lessons, exam = demo_workload(32, 2)
    files = [f"learn={write(tmp_path / 'l', lessons)}", f"eval={write(tmp_path / 'e', exam)}"]
    options = [
        f"model={parrot}",
        *QUICK,
        "train.learning_rate=0.01",
        "train.epochs=16",
        "eval_limit=2",
        "clients=1",
    ]
    uri = f"sqlite:///{tmp_path}/runs.db"
    with private_redis(tmp_path / "redis") as url:
        options += [f"redis.url={url}", f"mlflow.uri={uri}", "mlflow.experiment=ranks", *files]
        done = draftloop("bench", "--multirun", "tensor_parallel=1,2", *options, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert not connect(url).keys()
    for number in range(2):
        status = json.loads((tmp_path / f"report-{number}.json").read_text())["status"]
        versions = [each["version"] for each in status["trainer"]["candidates"]]
        assert status["traces"]["stored"] == 32 and 1 in versions, "each run starts from nothing"
    client = Registry(uri, tmp_path, "")._client
    runs = client.search_runs([client.get_experiment_by_name("ranks").experiment_id])
    assert sorted(run.info.run_name for run in runs) == ["tensor_parallel=1", "tensor_parallel=2"]
    assert not client.search_registered_models()
