"""Defaults for the host's tools, so that each is on PATH and installs where its user can write.

Each default has the lowest rank that its tool offers, so a user's or the operator's own setting wins.
"""

import math
import os
import re
import shlex
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sandkeeper_guest.proxy import java
from sandkeeper_server.providers.local.entries import Content, is_public, public_bytes
from sandkeeper_server.providers.local.identity import HOSTNAME, USER

_STANDARD_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
# The guest puts each user's own home in place of the tilde.
_USERS_PATH = ("~/.local/bin", "~/.cargo/bin", "~/go/bin", "~/.gem/bin")
_OWN = "/etc/sandkeeper"
_WRAPPERS, _FALLBACKS = f"{_OWN}/wrappers", f"{_OWN}/fallbacks"

_PYTHON = '#!/bin/sh\nexec python3 "$@"\n'
_PIP = """\
#!/bin/sh
python3 -c 'import pip' 2>/dev/null && exec python3 -m pip "$@"
wheel=$(python3 -c '
import glob, sysconfig
places = "/usr/share/python-wheels", sysconfig.get_path("stdlib") + "/ensurepip/_bundled"
print(*[wheel for place in places for wheel in glob.glob(place + "/pip-*.whl")][:1])')
[ -n "$wheel" ] && exec python3 "$wheel/pip" "$@"
echo "pip: this Python has no pip. Install python3-pip, with sudo here or on the host, or use an image." >&2
exit 127
"""
# A variable for all commands would also move the packages of an npm that nvm has installed.
_NPM = f"""\
#!/bin/sh
if [ ! -w {{prefix}} ] && [ -z "$NPM_CONFIG_GLOBALCONFIG$npm_config_globalconfig" ]; then
    export npm_config_globalconfig={_OWN}/npmrc
fi
IFS=:
for directory in $PATH; do
    [ -x "$directory/npm" ] && [ ! "$directory/npm" -ef "$0" ] && exec "$directory/npm" "$@"
done
echo 'npm: command not found' >&2
exit 127
"""
# Debian's own profile would replace PATH, and so lose the sandbox's and the spec's.
_PROFILE = """\
for directory in {path}; do
    case :$PATH: in *:"$directory":*) ;; *) PATH=$PATH:$directory ;; esac
done
export PATH
if [ -n "${{PS1-}}" ] && [ -n "${{BASH-}}" ] && [ -r /etc/bash.bashrc ]; then . /etc/bash.bashrc; fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then . "$script"; fi
done
unset directory script
"""


@dataclass(frozen=True)
class Toolchains:
    directories: tuple[str, ...]
    """The host's part of PATH."""
    java_settings: tuple[Path, ...]
    """The net.properties of each JDK."""

    @classmethod
    def among(cls, tools: Collection[Path]) -> Self:
        """The directories that the operator named come before the system's, and those found come after."""
        named = [*(found for tool in tools for found in _rust_toolchain(tool)), *tools]
        first = [str(tool / "bin") for tool in named if (tool / "bin").is_dir()]
        newest_postgres = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=_numbers_in)[-1:]
        found = [*sorted(Path("/usr/local").glob("*/bin")), *newest_postgres] if Path("/usr") in tools else []
        ordered = (*(each for each in first if each not in _STANDARD_PATH), *_STANDARD_PATH, *map(str, found))
        settings = map(Path, java.settings_files(map(str, tools)))
        shown = (*tools, Path("/etc"))
        return cls(
            tuple(dict.fromkeys(ordered)),
            tuple(sorted(path for path in settings if any(_is_shown(path, each) for each in shown))),
        )

    @property
    def search_path(self) -> tuple[str, ...]:
        return (_WRAPPERS, *_USERS_PATH, *self.directories, _FALLBACKS)

    def environment(self, cpus: float | None) -> dict[str, str]:
        env = {
            "PATH": ":".join(self.search_path),
            "LANG": "C.UTF-8",
            "GEM_HOME": "~/.gem",
            "DEBIAN_FRONTEND": "noninteractive",
        }
        if cpus and math.ceil(cpus) < (os.cpu_count() or 0):
            # These runtimes do not read the cgroup, or only their newest versions do. `nproc` obeys the last.
            env |= dict.fromkeys(("GOMAXPROCS", "PYTHON_CPU_COUNT", "OMP_NUM_THREADS"), str(math.ceil(cpus)))
        return env

    def etc_files(self, operators: Mapping[Path, Content]) -> dict[Path, bytes]:
        """By their paths under /etc. `operators` are the files that `local_etc_entries` brings."""

        def operators_text(name: str) -> str:
            content = operators.get(Path(name))
            return content.decode(errors="surrogateescape") if isinstance(content, bytes) else ""

        path = " ".join(each if each in _USERS_PATH else shlex.quote(each) for each in self.search_path)
        files = {
            "/etc/profile": _PROFILE.format(path=path),
            "/etc/xdg/pip/pip.conf": "[global]\nbreak-system-packages = true\nroot-user-action = ignore\n",
            "/etc/uv/uv.toml": "[pip]\nbreak-system-packages = true\n",
        }
        files = {name: text for name, text in files.items() if Path(name[len("/etc/") :]) not in operators}
        # In both formats, a later line wins.
        identity = f"[user]\n\tname = {USER}\n\temail = {USER}@{HOSTNAME}\n"
        files["/etc/gitconfig"] = identity + operators_text("gitconfig").removeprefix("\ufeff")
        if npm := self._find("npm"):
            prefix = npm.parents[1]
            settings = prefix / "etc/npmrc"
            hosts = public_bytes(settings) if _is_shown(settings, prefix) else b""
            parts = ("prefix=~/.local", hosts.decode(errors="surrogateescape"), operators_text("npmrc"))
            files[f"{_OWN}/npmrc"] = "\n".join(parts)
            files[f"{_WRAPPERS}/npm"] = _NPM.format(prefix=shlex.quote(str(prefix)))
        if self._find("python3"):
            files |= {f"{_FALLBACKS}/python": _PYTHON, f"{_FALLBACKS}/pip": _PIP, f"{_FALLBACKS}/pip3": _PIP}
        return {
            Path(name).relative_to("/etc"): text.encode(errors="surrogateescape")
            for name, text in files.items()
        }

    def java_copies(self) -> dict[Path, Path]:
        """With one id, the guest cannot point Java at the proxy. These copies under /etc already do."""
        return {
            path: path if path.is_relative_to("/etc") else Path(_OWN, "java", path.relative_to("/"))
            for path in self.java_settings
            if public_bytes(path)
        }

    def _find(self, program: str) -> Path | None:
        paths = (Path(directory, program) for directory in self.directories)
        return next((path for path in paths if os.path.isfile(path)), None)


def _is_shown(path: Path, directory: Path) -> bool:
    """Whether a sandbox that sees `directory` can get to `path`."""
    is_inside = os.path.exists(path) and path.resolve().is_relative_to(directory)
    return is_inside and is_public(path.resolve(), below=directory)


def _rust_toolchain(tool: Path) -> Iterator[Path]:
    """The default one, if `tool` is rustup's home. Its programs work without rustup, which wants to write."""
    with suppress(OSError, ValueError, KeyError):
        name = tomllib.loads((tool / "settings.toml").read_text())["default_toolchain"]
        yield from sorted((tool / "toolchains").glob(f"{name}*"))[:1]


def _numbers_in(path: Path) -> list[int]:
    return list(map(int, re.findall(r"\d+", str(path))))
