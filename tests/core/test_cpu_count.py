import os

import pytest

from datapipe.core import cpu_count
from tests.sources.files import write


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_cgroup_quota_limits_core_count(membership, files, expected, tmp_path, monkeypatch):
    for name, content in files.items():
        write(tmp_path / name, content)
    monkeypatch.setattr(cpu_count, "_CGROUP_MEMBERSHIP_FILE", write(tmp_path / "self", membership))
    monkeypatch.setattr(cpu_count, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(cpu_count, "read_cpu_quota", cpu_count.read_cpu_quota.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("DATAPIPE_NUM_THREADS", raising=False)
    assert cpu_count.count_usable_cores() == expected
