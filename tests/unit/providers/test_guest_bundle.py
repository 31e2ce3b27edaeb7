import os
import sys

import pytest

from sandkeeper_guest import pack
from sandkeeper_server.providers import guest_bundle


@pytest.fixture
def build(tmp_path, tmp_path_factory, monkeypatch):
    """Returns the pack of a new bundle with one more module, and whether anything was compiled for it."""
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    monkeypatch.setattr(pack, "__file__", str(tmp_path / "pack.py"))
    (tmp_path / "__pycache__").mkdir()
    compiled, packed = [], guest_bundle._packed
    monkeypatch.setattr(guest_bundle, "_packed", lambda files: compiled.append(files) or packed(files))

    def build(source=b"x = 1"):
        files = dict.fromkeys(guest_bundle.BEFORE_THE_PACK, b"") | {"sandkeeper_guest/more.py": source}
        monkeypatch.setattr(guest_bundle, "sources", lambda: files)
        compiled.clear()
        bundle = guest_bundle.build(tmp_path_factory.mktemp("data"))
        return (bundle / pack.FILE_NAME).read_bytes(), bool(compiled)

    return build


def test_the_guest_is_compiled_once_for_all_data_directories(build):
    first, _ = build()
    assert build() == (first, False)


def test_a_changed_guest_is_compiled_again(build):
    first, _ = build()
    second, compiled = build(b"x = 2")
    assert compiled
    assert second != first


def test_a_half_written_cache_is_replaced(build, tmp_path):
    build()
    (cache,) = (tmp_path / "__pycache__").iterdir()
    cache.write_bytes(cache.read_bytes()[:-1])
    assert [build()[1], build()[1]] == [True, False]


def test_a_cache_that_cannot_be_written_is_done_without(build, tmp_path):
    (tmp_path / "__pycache__").rmdir()
    assert [build()[1], build()[1]] == [True, True]


def test_no_umask_lets_others_write_the_compiled_guest(build, tmp_path):
    umask = os.umask(0)
    try:
        build()
    finally:
        os.umask(umask)
    [kept] = tmp_path.glob("__pycache__/*.pack")
    assert kept.stat().st_mode & 0o777 == 0o644
