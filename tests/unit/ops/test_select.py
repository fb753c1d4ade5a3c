import pytest

from serving.ops.select import usable_cores


@pytest.mark.parametrize(
    ("quota", "siblings", "cores"),
    [("max 100000", 1, 8), ("max 100000", 2, 4), ("250000 100000", 1, 2)],
)
def test_threads_follow_the_cores_really_available(tmp_path, monkeypatch, quota, siblings, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)))
    files = {
        f"devices/system/cpu/cpu{i}/topology/thread_siblings_list": i // siblings for i in range(8)
    }
    for name, text in {**files, "fs/cgroup/cpu.max": quota}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(str(text))
    assert usable_cores(tmp_path) == cores
