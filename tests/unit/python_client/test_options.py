import pytest

from sandkeeper.options import sandbox_spec


def test_sizes_may_be_text():
    resources = sandbox_spec({"memory_bytes": "2GiB", "disk_bytes": " 1.5 gib"}).resources
    assert (resources.memory_bytes, resources.disk_bytes) == (2 << 30, 3 << 29)
    with pytest.warns(UserWarning, match="write 2GiB"):
        assert sandbox_spec({"memory_bytes": "2g"}).resources.memory_bytes == 2 << 30


@pytest.mark.parametrize("size", ["1,024 MiB", "1 024MiB", "much", ""])
def test_a_size_is_never_read_in_part(size):
    with pytest.raises(ValueError, match="disk_bytes must be"):
        sandbox_spec({"disk_bytes": size})
