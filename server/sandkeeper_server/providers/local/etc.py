"""The /etc that sandboxes share: an identity of their own, and what the host's tools need to work."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from sandkeeper_server.providers.id_map import USER_ID

USER = "sandbox"
HOME = "/home/sandbox"
HOSTNAME = "sandbox"

# Nothing that may hold a credential or describe the host's network: no pip.conf, npmrc, gitconfig or maven
# settings. The operator can add those.
_FROM_HOST = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d ld-musl-*.path
    ssl/certs ssl/cert.pem ssl/openssl.cnf ca-certificates/extracted crypto-policies
    pki/ca-trust pki/java pki/tls/cert.pem pki/tls/certs/ca-* pki/tls/openssl.cnf
    os-release debian_version lsb-release redhat-release alpine-release
    localtime timezone locale.alias mime.types magic protocols services rpc shells inputrc terminfo
    fonts groff manpath.config papersize ImageMagick-* texmf vim/vimrc
    java java-* maven/m2.conf maven/logging python3* perl R php mono dpkg/origins
""".split()  # noqa: SIM905

NETWORK_FILES = {
    "hostname": f"{HOSTNAME}\n",
    "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n",
    "resolv.conf": "",
}
_OWN = {
    "passwd": (
        "root:x:0:0:root:/root:/bin/bash\n"
        f"{USER}:x:{USER_ID}:{USER_ID}:Sandbox:{HOME}:/bin/bash\n"
        "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n"
    ),
    "group": f"root:x:0:\n{USER}:x:{USER_ID}:\nnogroup:x:65534:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    **NETWORK_FILES,
}

# A file's bytes, a link's target, or None for a directory.
_Entry = bytes | str | None


def etc_entries(extra_patterns: Sequence[str], host: Path = Path("/etc")) -> dict[Path, _Entry]:
    """By their paths under /etc."""
    wanted: dict[Path, _Entry] = {}
    for pattern in (*_FROM_HOST, *extra_patterns):
        for match in host.glob(pattern.removeprefix("/etc/").strip("/")):
            name = match.relative_to(host)
            wanted |= dict.fromkeys(name.parents[:-1])
            # What a pattern names is copied itself, as its link might lead out of a sandbox's view.
            wanted |= public_entries(match if name.name == "localtime" else match.resolve(), name)
    wanted |= {Path(name): text.encode() for name, text in _OWN.items()}
    wanted[Path("mtab")] = "/proc/self/mounts"
    return wanted


def refresh_etc(target: Path, extra_patterns: Sequence[str], host: Path = Path("/etc")) -> None:
    """Bring `target` up to date in place, an entry at a time, since running sandboxes have it mounted."""
    wanted = etc_entries(extra_patterns, host)
    target.mkdir(exist_ok=True)
    target.chmod(0o755)
    present = dict(public_entries(target, Path()))
    del present[Path()]
    for name in sorted(present, reverse=True):
        if name not in wanted or (wanted[name] is None) != (present[name] is None):
            (os.rmdir if present.pop(name) is None else os.unlink)(target / name)
    for name, entry in sorted(wanted.items()):
        if name not in present or present[name] != entry:
            _write(target / name, entry, draft=target.with_suffix(".draft"))


def public_entries(path: Path, name: Path) -> Iterator[tuple[Path, _Entry]]:
    """What every user of the host may read at and under `path`."""
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            yield name, os.readlink(path)
        elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
            yield name, path.read_bytes()
        elif stat.S_ISDIR(mode) and mode & stat.S_IROTH and mode & stat.S_IXOTH:
            yield name, None
            for child in os.listdir(path):
                yield from public_entries(path / child, name / child)
    except (FileNotFoundError, PermissionError):
        return


def _write(path: Path, entry: _Entry, draft: Path) -> None:
    if entry is None:
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
        return
    draft.unlink(missing_ok=True)
    if isinstance(entry, str):
        draft.symlink_to(entry)
    else:
        draft.write_bytes(entry)
        draft.chmod(0o644)
    draft.replace(path)
