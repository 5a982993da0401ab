"""The cores and the memory that a process may use."""

import pytest

from samestep.launch import limits, resources
from samestep.processes import RankInfo


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step\n",
            {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000", "job/memory.max": "4000"},
        ),
        (
            "2:cpu,cpuacct:/a\n1:memory:/a\n",
            {"cpu/cpu.cfs_quota_us": "3", "cpu/cpu.cfs_period_us": "1", "memory/a/memory.limit_in_bytes": "4000"},
        ),
    ],
)
def test_a_control_group_limits_cores_and_cache(membership, files, tmp_path, monkeypatch):
    for name, text in {"own": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(limits, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(64)))
    assert (resources.cores_for(RankInfo()), resources.default_cache_bytes()) == (3, 1000)
