import pytest

from loaderbench import cgroups, memory, system


@pytest.fixture(autouse=True)
def made_up_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)


@pytest.mark.parametrize(
    "line, top, names, unlimited",
    [
        ("0::/job/task", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "3:cpu:/other\n4:memory:/job/task",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            2**63,
        ),
    ],
)
def test_the_limit_of_an_enclosing_cgroup_holds(tmp_path, line, top, names, unlimited):
    (tmp_path / "cgroup").write_text(line)
    for group, limit in ("job", 1000), ("job/task", unlimited):
        folder = tmp_path / top / group
        folder.mkdir(parents=True)
        (folder / names[0]).write_text(f"{limit}\n")
        (folder / names[1]).write_text("700\n")
        (folder / "memory.stat").write_text(f"anon 500\n{names[2]} 200\n")
    assert (memory.available_memory(), memory.total_memory()) == (500, 1000)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/task", {"job/cpu.max": "50000 100000", "job/task/cpu.max": "max 100000"}),
        (
            "4:memory:/other\n3:cpu,cpuacct:/job/task",
            {
                **{"cpu/job/cpu.cfs_quota_us": "50000", "cpu/job/cpu.cfs_period_us": "100000"},
                **{"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            },
        ),
    ],
)
def test_the_cpu_quota_of_an_enclosing_cgroup_holds(tmp_path, line, files):
    for name, text in {"cgroup": line, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (system.core_limit(), system.usable_cores()) == (0.5, 1)
