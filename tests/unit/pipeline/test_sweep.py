import pytest

from conf.errors import UserError
from pipeline.commands.sweep import configs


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
