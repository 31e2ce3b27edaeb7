"""The guest as providers ship it: its files, and the command lines that run them."""

import hashlib
import importlib.util
import marshal
import os
import py_compile
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import sandkeeper_guest
from sandkeeper_guest import pack
from sandkeeper_guest.code import kernel_sources
from sandkeeper_guest.storage import RUN_DIRECTORY as RUN_DIRECTORY
from sandkeeper_guest.storage import STATE_DIRECTORY as STATE_DIRECTORY
from sandkeeper_server.providers.durable_files import flush_tree

MOUNT_POINT = "/.sandkeeper"
"""Where Sandkeeper's own providers show the guest's files and its Python."""

# Imports make no garbage, so the collector is off during them. `main` turns it on again.
_ENTRY = (
    "import gc,sys;gc.disable();sys.path.insert(0,sys.argv.pop(1));from sandkeeper_guest import pack;"
    "pack.use(sys.path[0]);from sandkeeper_guest.{} import main;main()"
)
BEFORE_THE_PACK = ("sandkeeper_guest/__init__.py", "sandkeeper_guest/pack.py")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass(frozen=True)
class HandedOver:
    """The guest connects to the Unix socket at `path`, and is sent its listening socket there."""

    path: str


def sources() -> dict[str, bytes]:
    """The guest's files by their paths in a bundle. Any Python from 3.11 on runs them."""
    return dict(_read_sources())


@cache
def _read_sources() -> dict[str, bytes]:
    package = Path(sandkeeper_guest.__file__).parent
    # The kernel is for the sandbox's own Python, and the guest needs it only as text.
    paths = (path for path in sorted(package.rglob("*.py")) if path.parent != package / "code/kernel")
    files = {str(path.relative_to(package.parent)): path.read_bytes() for path in paths}
    return files | {
        "sandkeeper_guest/code/kernel_sources.py": f"SOURCES = {kernel_sources.SOURCES!a}\n".encode()
    }


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def build(parent: Path) -> Path:
    """A world-readable directory under `parent` with the guest, precompiled for this interpreter. It blocks.

    It is named for its content and never changes, so an upgrade does not disturb running sandboxes.
    """
    files = sources()
    digest = hashlib.sha256(importlib.util.MAGIC_NUMBER + repr(files).encode()).hexdigest()[:16]

    def fill(directory: Path) -> None:
        for name, source in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(source)
        for name in BEFORE_THE_PACK:
            precompile(directory / name, name)
        (directory / pack.FILE_NAME).write_bytes(_cached_pack(files, digest))

    return publish(parent / f"guest-{digest}", fill)


def _cached_pack(files: Mapping[str, bytes], digest: str) -> bytes:
    """Compiling would slow each start with a new data directory.

    So the pack is kept where Python keeps the guest's bytecode, if it does and may write there.
    """
    kept = Path(importlib.util.cache_from_source(pack.__file__)).with_suffix(".pack")
    with suppress(OSError):
        checksum, content = (cached := kept.read_bytes())[:_CHECKSUM_BYTES], cached[_CHECKSUM_BYTES:]
        if checksum == _checksum(digest, content):
            return content
    content = _packed(files)
    if not sys.dont_write_bytecode:
        # Whoever can write it can run code as the server. So, as with bytecode, no umask widens its mode.
        with suppress(OSError), open(kept, "wb", opener=partial(os.open, mode=0o644)) as file:
            file.write(_checksum(digest, content) + content)
    return content


def _checksum(digest: str, content: bytes) -> bytes:
    """It matches no pack of other sources, nor one that is half written."""
    return hashlib.sha256(digest.encode() + content).digest()


def _packed(files: Mapping[str, bytes]) -> bytes:
    places, codes = {}, bytearray()
    for name, source in files.items():
        code = marshal.dumps(compile(source, name, "exec", dont_inherit=True, optimize=2))
        places[module_name(name)] = (len(codes), len(code), name.endswith("/__init__.py"))
        codes += code
    index = marshal.dumps(places)
    return len(index).to_bytes(pack.LENGTH_BYTES) + index + codes


def remove_bundles(parent: Path, *, keep: Container[str]) -> None:
    """Remove what earlier versions built under `parent`, except the names in `keep`. It blocks."""
    for path in parent.glob("guest-*"):
        if path.name not in keep:
            # Renamed first, or after a downgrade a half-removed bundle would be taken for a whole one.
            path.rename(parent / f".draft-{uuid.uuid4().hex}")
    for path in parent.glob(".draft-*"):
        shutil.rmtree(path, ignore_errors=True)


def bytecode_path(source: Path) -> Path:
    """Where the guest's Python looks. PYTHONPYCACHEPREFIX and PYTHONOPTIMIZE apply only to the server's."""
    return source.parent / "__pycache__" / f"{source.stem}.{sys.implementation.cache_tag}.pyc"


def precompile(source: Path, shown_as: str) -> None:
    """Write bytecode that is never checked against its source. It has no docstrings, to save memory."""
    py_compile.compile(
        str(source),
        cfile=str(bytecode_path(source)),
        dfile=shown_as,
        doraise=True,
        optimize=2,
        invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
    )


def publish(target: Path, fill: Callable[[Path], None]) -> Path:
    """Make a world-readable directory that appears whole or not at all, unless it is there already."""
    if target.is_dir():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=target.parent))
    try:
        fill(draft)
        for path in (draft, *draft.rglob("*")):
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
        # Or a power cut could leave the name with empty files, which no later server would replace.
        flush_tree(draft)
        draft.rename(target)
    except OSError:
        if not target.is_dir():
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return target


def guest_argv(
    python: str,
    bundle: str,
    *,
    listen: int | str | HandedOver,
    env: Mapping[str, str] | None = None,
    user: str = "",
    workdir: str = "",
    inherit: bool = False,
    run_directory: str = RUN_DIRECTORY,
    state_directory: str = STATE_DIRECTORY,
) -> list[str]:
    """Paths are as the sandbox sees them. `listen` is an inherited listening socket, or a path to bind.

    `env`, `user` and `workdir` are defaults, which a spec overrides. With `inherit`, so are the environment
    and the directory that the guest starts in, for a provider that cannot read an image's settings.
    """
    if isinstance(listen, HandedOver):
        listener = ("--listen-from", listen.path)
    else:
        listener = ("--listen-fd" if isinstance(listen, int) else "--listen", str(listen))
    options = [
        listener,
        ("--inherit", "yes" if inherit else ""),
        ("--run-directory", run_directory),
        ("--state-directory", state_directory),
    ]
    return [
        *module_argv(python, bundle, "boot"),
        *_words(options),
        *default_options(env or {}, user, workdir),
    ]


def default_options(env: Mapping[str, str], user: str, workdir: str) -> list[str]:
    """The part of the guest's command line that says what a spec's `env`, `user` and `workdir` default to."""
    variables = (("--env", f"{name}={value}") for name, value in env.items())
    return _words([("--user", user), ("--workdir", workdir), *variables])


def _words(options: Iterable[tuple[str, str]]) -> list[str]:
    return [word for name, value in options if value for word in (name, value)]


def relay_argv(python: str, bundle: str, socket_path: str, *, silence: float | None = None) -> list[str]:
    """A program whose stdin and stdout are a link. It exits after `silence` seconds without input."""
    patience = [] if silence is None else ["--silence", str(silence)]
    return [*module_argv(python, bundle, "boot"), "--relay", socket_path, *patience]


def module_argv(python: str, bundle: str, module: str) -> list[str]:
    """Calls `main` in a module of the guest's package. Its arguments follow."""
    return [python, "-I", "-S", "-B", "-X", "utf8", "-c", _ENTRY.format(module), bundle]
