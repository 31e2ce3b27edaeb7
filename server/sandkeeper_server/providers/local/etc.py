"""The /etc that sandboxes share: an identity of their own, and what the host's tools need to work."""

import os
from collections.abc import Sequence
from pathlib import Path

from sandkeeper_guest.proxy import java
from sandkeeper_server.providers.id_map import USER_ID
from sandkeeper_server.providers.local import dpkg
from sandkeeper_server.providers.local.entries import Content, mode_for, public_bytes, public_entries
from sandkeeper_server.providers.local.identity import HOME, HOSTNAME, NETWORK_FILES, USER
from sandkeeper_server.providers.local.toolchains import Toolchains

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

_NO_TOOLCHAINS = Toolchains((), ())


def etc_entries(
    extra_patterns: Sequence[str], host: Path = Path("/etc"), toolchains: Toolchains = _NO_TOOLCHAINS
) -> dict[Path, Content]:
    """By their paths under /etc. A parent directory may be left implicit."""
    operators = _matching(extra_patterns, host)
    wanted: dict[Path, Content] = dict(dpkg.unchanged_conffiles(host))
    wanted |= _matching(_FROM_HOST, host) | operators
    wanted |= toolchains.etc_files(operators)
    wanted |= {Path(name): text.encode() for name, text in _OWN.items()}
    wanted[Path("mtab")] = "/proc/self/mounts"
    return wanted


def _matching(patterns: Sequence[str], host: Path) -> dict[Path, Content]:
    found: dict[Path, Content] = {}
    for pattern in patterns:
        for match in host.glob(pattern.removeprefix("/etc/").strip("/")):
            name = match.relative_to(host)
            # What a pattern names is copied itself, as its link might lead out of a sandbox's view.
            found |= public_entries(match if name.name == "localtime" else match.resolve(), name)
    return found


def refresh_etc(
    target: Path,
    extra_patterns: Sequence[str],
    host: Path = Path("/etc"),
    toolchains: Toolchains = _NO_TOOLCHAINS,
) -> None:
    """Bring `target` up to date in place, an entry at a time, since running sandboxes have it mounted."""
    wanted = etc_entries(extra_patterns, host, toolchains)
    for original, copy in toolchains.java_copies().items():
        if (name := copy.relative_to("/etc")) in wanted or copy != original:
            wanted[name] = java.with_proxy(public_bytes(original), HOSTNAME)
    # A parent takes the place of any link of its name, so that no write follows one.
    wanted |= {parent: None for each in {name.parent for name in wanted} for parent in (each, *each.parents)}
    del wanted[Path()]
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


def _write(path: Path, entry: Content, draft: Path) -> None:
    if entry is None:
        path.mkdir(exist_ok=True)
        path.chmod(0o755)
        return
    draft.unlink(missing_ok=True)
    if isinstance(entry, str):
        draft.symlink_to(entry)
    else:
        draft.write_bytes(entry)
        draft.chmod(mode_for(entry))
    draft.replace(path)
