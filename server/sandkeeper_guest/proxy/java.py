"""Java ignores the proxy variables, and prints a line at each start if another variable gives it options.

So the proxy goes into each JDK's net.properties, which holds the defaults for those options.
"""

from __future__ import annotations

import os
import stat

from sandkeeper_guest.proxy import PROXY_HOST, PROXY_PORT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator

    Change = Callable[[bytes, str], bytes]

OPTIONS = "JAVA_TOOL_OPTIONS"
"""The variable that every JVM reads."""

_USUAL_PLACE = "/usr/lib/jvm"
_NAME = "net.properties"
_MARK = b"\n# Sandkeeper's proxy\n"
_MAX_BYTES = 1 << 20


def properties(hostname: str) -> list[str]:
    proxy = {"proxyHost": PROXY_HOST, "proxyPort": PROXY_PORT}
    lines = [f"{scheme}.{name}={value}" for scheme in ("http", "https") for name, value in proxy.items()]
    # Java adds its own list to this: localhost, 0.0.0.0 and the loopback addresses.
    return [*lines, f"http.nonProxyHosts={hostname}"]


def with_proxy(settings: bytes, hostname: str) -> bytes:
    if _MARK in settings or b"\nhttp.proxyHost" in settings or b"\nhttps.proxyHost" in settings:
        return settings
    return settings + _MARK + "".join(f"{line}\n" for line in properties(hostname)).encode()


def without_proxy(settings: bytes, hostname: str) -> bytes:
    return settings.replace(with_proxy(b"", hostname), b"")


def homes_in(env: dict[str, str]) -> list[str]:
    """The directories that the environment suggests may be JDKs."""
    # The `java` on the path is often a link into a JDK that lies elsewhere, as with conda.
    programs = (f"{directory}/java" for directory in env.get("PATH", "").split(":") if directory[:1] == "/")
    directories = map(os.path.dirname, _real_paths(programs))
    homes = [env.get("JAVA_HOME", ""), *map(os.path.dirname, directories)]
    return [home for home in homes if home.startswith("/")]


def settings_files(homes: Iterable[str]) -> set[str]:
    """The real paths, for the JDKs in the usual place and for any of `homes` that is one."""
    found = _find(homes, [f"{place}/{_NAME}" for place in ("conf", "jre/lib", "lib")])
    return {path for path in found if os.path.basename(path) == _NAME}


def trust_stores(homes: Iterable[str]) -> list[str]:
    """Of the same JDKs as `settings_files`."""
    places, names = ("lib", "jre/lib"), ("cacerts", "jssecacerts")
    return sorted(_find(homes, [f"{place}/security/{name}" for place in places for name in names]))


def _find(homes: Iterable[str], names: list[str]) -> set[str]:
    try:
        usual = [f"{_USUAL_PLACE}/{name}" for name in os.listdir(_USUAL_PLACE)]
    except OSError:
        usual = []
    paths = (f"{home}/{name}" for home in (*usual, *homes) for name in names)
    return set(_real_paths(paths))


def _real_paths(paths: Iterable[str]) -> Iterator[str]:
    """Of those that exist. This may precede each command, and `realpath` takes many times as long."""
    for path in paths:
        try:
            handle = os.open(path, os.O_PATH)
        except OSError:
            continue
        try:
            yield os.readlink(f"/proc/self/fd/{handle}")
        finally:
            os.close(handle)


def stamp() -> int:
    """Changes when a JDK is installed in the usual place."""
    try:
        return os.stat(_USUAL_PLACE).st_mtime_ns
    except OSError:
        return 0


def edit(path: str, change: Change, hostname: str) -> None:
    """The directory is opened once, so its owner cannot swap in a link and have root write somewhere else."""
    directory = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        _edit_in(directory, change, hostname)
    finally:
        os.close(directory)


def _edit_in(directory: int, change: Change, hostname: str) -> None:
    """The file is replaced, since a sandbox may own a directory of the host's tools and not its files."""
    with open(os.open(_NAME, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory), "rb") as file:
        info = os.fstat(file.fileno())
        if not stat.S_ISREG(info.st_mode) or not info.st_mode & stat.S_IROTH or info.st_size > _MAX_BYTES:
            return
        settings = file.read(_MAX_BYTES)
    if (changed := change(settings, hostname)) == settings:
        return
    draft = f"{_NAME}.{os.urandom(4).hex()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=directory), "wb") as file:
        file.write(changed)
        os.fchmod(file.fileno(), info.st_mode & 0o666)
        try:
            os.fchown(file.fileno(), info.st_uid, info.st_gid)
        except OSError:
            pass  # A guest that is not root cannot give files away.
    os.replace(draft, _NAME, src_dir_fd=directory, dst_dir_fd=directory)
