import psutil
import pytest

from lorakit.parallel import host_memory


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\nshmem 100\n")
    return tmp_path


def test_container_has_its_limit_less_what_it_cannot_drop(cgroup):
    (cgroup / "memory.max").write_text("1000\n")
    assert host_memory.host_memory() == (1000, 600)


@pytest.mark.parametrize("limit", [None, "max", 2**60])
def test_without_a_lower_limit_it_is_the_machines(limit, cgroup):
    if limit:
        (cgroup / "memory.max").write_text(f"{limit}\n")
    assert host_memory.host_memory().total == psutil.virtual_memory().total
