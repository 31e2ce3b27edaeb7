import os
import shutil
import subprocess
import sys

import pytest

from sandkeeper_guest.launcher.user_namespace import UNMAPPABLE
from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.local import ids
from sandkeeper_server.providers.local.settings import LocalSettings

USER = 54321


@pytest.fixture
def choose(tmp_path, monkeypatch):
    (tmp_path / "local").mkdir()
    monkeypatch.setattr(shutil, "which", lambda name: name)

    def choose(uid, grants="", **settings):
        monkeypatch.setattr(os, "geteuid", lambda: uid)
        for name in ("subuid", "subgid"):
            (tmp_path / name).write_text(grants)
        return ids.choose(LocalSettings(**settings), tmp_path / "local", tmp_path)

    return choose


def test_a_root_server_picks_a_range_that_nobody_has_and_keeps_it(choose):
    first = choose(0, f"someone:{0x70000000 + 5}:65536\n").current

    assert (first.uid, first.first_uid) == (65531, 0x70020000)
    assert choose(0).current == first
    with pytest.raises(StartupError, match=f"belong to the range from {0x70020000}"):
        choose(0, local_id_range=0x70030000)


@pytest.mark.parametrize(
    ("grants", "settings", "owner"),
    [("someone:100000:65536", {}, "someone in"), ("", {"local_uid": 165536}, "local_uid")],
)
def test_a_range_that_overlaps_others_ids_is_refused(choose, grants, settings, owner):
    with pytest.raises(StartupError, match=f"local_id_range: .* overlap {owner}"):
        choose(0, grants, local_id_range=150000, **settings)


def test_a_user_gets_the_first_grant_that_is_large_enough(choose):
    grants = f"# comment\r\nother:100000:65536\r\n\r\n{USER}:200000:1000\r\n{USER}:300000:65536\r\n"

    assert choose(USER, grants).current.first_uid == 300000


def test_a_user_with_no_grant_or_no_newuidmap_is_told_the_fix(choose, monkeypatch):
    assert "usermod --add-subuids" in choose(USER).why_one

    monkeypatch.setattr(shutil, "which", lambda name: None)
    chosen = choose(USER, f"{USER}:300000:65536")

    assert not chosen.current.many
    assert "install uidmap" in chosen.why_one


def test_root_is_off_by_default_only_in_a_data_directory_from_before_it(choose, tmp_path):
    (tmp_path / "local/sandboxes").mkdir()

    assert "set local_root = true" in choose(0).why_one
    assert choose(0, local_root=True).current.many
    assert not choose(0).current.many


def test_a_new_data_directory_keeps_its_default_once_it_has_sandboxes(choose, tmp_path):
    assert not choose(0, local_root=False).current.many
    (tmp_path / "local/sandboxes").mkdir()

    assert choose(0).current.many


def test_a_range_that_cannot_be_mapped_fails_in_the_words_that_the_trial_looks_for():
    """As for the root of a container that has few ids."""
    code = (
        "from sandkeeper_guest.launcher.user_namespace import *;"
        "made_by(enter_unmapped, ['user'], ([(0, 70000, 1)], [(0, 70000, 1)]))"
    )
    command = ["unshare", "--map-root-user", sys.executable, "-c", code]

    assert UNMAPPABLE in subprocess.run(command, capture_output=True, text=True).stderr
