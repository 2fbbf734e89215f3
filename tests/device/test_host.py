import pytest

from hpo_batch.device.host import host_memory

V1 = "4:memory:/job/step\n", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
V2 = "0::/job/step\n", "", "memory.max", "memory.current", "inactive_file"


@pytest.mark.parametrize("layout", [V1, V2])
def test_a_parent_groups_limit_counts_and_its_file_cache_does_not(layout, tmp_path):
    membership, top, limit, usage, cache = layout
    (tmp_path / "cgroup").write_text(membership)
    for group, most in (("job", "1000000"), ("job/step", "max")):
        folder = tmp_path / top / group
        folder.mkdir(parents=True)
        (folder / limit).write_text(most)
        (folder / usage).write_text("700000")
        (folder / "memory.stat").write_text(f"anon 5\n{cache} 300000\n")
    assert host_memory(tmp_path / "cgroup", tmp_path) == (1_000_000, 600_000)


def test_with_no_control_groups_the_host_decides(tmp_path):
    capacity, available = host_memory(tmp_path / "absent", tmp_path)
    assert capacity > available > 2**20
