"""The cores and the memory that the process may use."""

import pytest

from clearhead_service import resources


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_threads_and_memory_follow_the_container(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in (files | {"memory.max": str(1 << 30)}).items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(32), raising=False)
    assert resources.count_usable_cores() == cores
    assert resources.get_available_memory() < 1 << 30


@pytest.mark.parametrize(("affinity", "core_count"), [({0, 4}, 1), ({0, 1}, 2), ({0, 1, 4, 5, 6}, 3), (range(8), 4)])
def test_hyperthreads_of_one_core_count_once(tmp_path, monkeypatch, affinity, core_count):
    for cpu in range(8):
        (directory := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (directory / "thread_siblings_list").write_text(f"{cpu % 4},{cpu % 4 + 4}\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "CPU_DIRECTORY", tmp_path)
    monkeypatch.setattr(resources.psutil, "cpu_count", lambda logical: 4)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: affinity, raising=False)
    assert resources.count_usable_cores() == core_count


@pytest.mark.parametrize(("high", "maximum"), [("5000", "max"), ("5000", "9000"), ("max", "5000"), ("9000", "5000")])
def test_available_memory_follows_lower_cgroup_limit(tmp_path, monkeypatch, high, maximum):
    (tmp_path / "memory.high").write_text(high + "\n")
    (tmp_path / "memory.max").write_text(maximum + "\n")
    monkeypatch.setattr(resources, "CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "get_resident_memory", lambda: 1000)
    assert resources.get_available_memory() == 4000
