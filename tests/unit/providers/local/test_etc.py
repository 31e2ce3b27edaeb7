import hashlib
import os
import subprocess

from sandkeeper_server.providers.local.etc import refresh_etc


def write(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def test_only_listed_entries_that_everyone_may_read_are_copied(tmp_path):
    host, etc = tmp_path / "host", tmp_path / "etc"
    for name in ("ssl/certs/ca.pem", "ssl/private/key", "pip.conf", "npmrc", "passwd"):
        write(host / name, "from the host")
    write(host / "ssl/certs/key", "private", 0o600)

    refresh_etc(etc, ["/etc/pip.conf", "passwd"], host)

    copied = {path for path in etc.rglob("*") if not path.is_symlink() and path.is_file()}
    assert {path for path in copied if path.read_text() in ("from the host", "private")} == {
        etc / "ssl/certs/ca.pem",
        etc / "pip.conf",
    }


def test_a_refresh_follows_the_host_without_replacing_the_mounted_directory(tmp_path):
    host, etc = tmp_path / "host", tmp_path / "etc"
    for name in ("services", "pip.conf", "fonts/conf/old"):
        write(host / name, "old")
    refresh_etc(etc, ["pip.conf"], host)
    inode = etc.stat().st_ino
    write(host / "services", "new")
    (host / "fonts/conf").rename(tmp_path / "gone")
    (host / "fonts/conf").symlink_to("/usr/share/fonts")

    refresh_etc(etc, [], host)

    assert (etc.stat().st_ino, (etc / "services").read_text()) == (inode, "new")
    assert os.readlink(etc / "fonts/conf") == "/usr/share/fonts"
    assert not (etc / "pip.conf").exists()


def test_a_conffile_is_copied_only_if_it_is_public_and_as_its_package_shipped_it(tmp_path):
    host, etc = tmp_path / "host", tmp_path / "etc"
    names = ["tool/same", "tool/edited", "tool/shut", "shut/file", "apt/sources.list.d/own.list", "pip.conf"]
    digest = hashlib.md5(b"shipped").hexdigest()
    for name in names:
        write(host / name, "edited" if "edited" in name else "shipped", 0o600 if "/shut" in name else 0o644)
    (host / "shut").chmod(0o700)
    listed = "".join(f" /etc/{name} {digest}\n" for name in [*names, "removed"])
    write(tmp_path / "var/lib/dpkg/status", f"Package: tool\nConffiles:\n{listed}Description: d\n")

    refresh_etc(etc, [], host)

    assert [name for name in [*names, "removed"] if (etc / name).exists()] == ["tool/same"]


def test_the_operators_settings_win_over_the_defaults(tmp_path):
    host, etc = tmp_path / "host", tmp_path / "etc"
    write(host / "gitconfig", "\ufeff[user]\r\nname = Operator")
    write(host / "profile", "own")

    refresh_etc(etc, ["gitconfig", "profile"], host)

    def setting(name):
        return subprocess.check_output(
            ["git", "config", "--file", etc / "gitconfig", name], text=True
        ).strip()

    assert (setting("user.name"), setting("user.email")) == ("Operator", "sandbox@sandbox")
    assert (etc / "profile").read_text() == "own"
