"""What the TypeScript and Go SDKs pack, and what they make of a hostile archive.

A stand-in plays the server.
"""

import io
import json
import random
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from tarfile import DIRTYPE, LNKTYPE, REGTYPE, SYMTYPE

import pytest

from sandkeeper.archives.ignoring import Exclusions
from sandkeeper.archives.packing import walk
from tests.harness import go, typescript
from tests.harness.programs import run
from tests.harness.server import clean_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

REFUSED = "INVALID_ARCHIVE"


@dataclass
class Sdk:
    command: Callable[[], list]
    directory_in_the_way: str
    """Its error for an entry that would replace a directory with something in it."""
    name_not_utf8: str | None
    """Its error for such a name, if it cannot write one."""

    def perform(self, jobs):
        return json.loads(run(*self.command(), json.dumps(jobs, default=str), env=clean_environment()))


SDKS = {
    "typescript": Sdk(lambda: typescript.program("test/archives.ts"), "EISDIR", REFUSED),
    "go": Sdk(lambda: go.program("internal/archivedriver"), "ENOTEMPTY", None),
}


@pytest.fixture(params=SDKS)
def sdk(request):
    return SDKS[request.param]


def archive_of(entries):
    """Each entry is a type, a name and perhaps a link's target and PAX headers."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for kind, name, *more in entries:
            info = tarfile.TarInfo(name)
            info.type, info.mode, info.size = kind, 0o6777, 3 * (kind == REGTYPE)
            info.linkname, info.pax_headers = (*more, *("", {})[len(more) :])
            tar.addfile(info, io.BytesIO(b"new"))
    return archive.getvalue()


def download_each(sdk, archives, root):
    """Returns the errors. Each target begins with a link to the outside, which must end as it began."""
    (outside := root / "outside").mkdir()
    (outside / "file").write_text("old")
    before = [path.stat() for path in (outside, outside / "file")]
    jobs = []
    for number, archive in enumerate(archives):
        (root / f"{number}.tar").write_bytes(archive)
        (root / str(number)).mkdir()
        (root / f"{number}/existing").symlink_to(outside)
        jobs.append({"op": "download", "archive": root / f"{number}.tar", "directory": root / str(number)})

    errors = sdk.perform(jobs)

    after = [path.stat() for path in (outside, outside / "file")]
    assert [status.st_ctime_ns for status in after] == [status.st_ctime_ns for status in before]
    assert len([*root.iterdir()]) == 2 * len(archives) + 1
    assert not [path for job in jobs for path in job["directory"].iterdir() if path.lstat().st_mode & 0o6000]
    return errors


def test_a_hostile_archive_changes_nothing_outside_its_target(sdk, tmp_path):
    file = str(tmp_path / "outside/file")
    cases = [
        (REFUSED, [(REGTYPE, "../outside/file")]),
        (REFUSED, [(REGTYPE, file)]),
        (REFUSED, [(REGTYPE, "a", "", {"path": "../outside/file"})]),
        (REFUSED, [(REGTYPE, "a", "", {"GNU.sparse.size": "99999999999"})]),
        (REFUSED, [(REGTYPE, "a/" * 3000)]),
        (REFUSED, [(REGTYPE, "existing/file")]),
        (REFUSED, [(DIRTYPE, "existing/new")]),
        (REFUSED, [(SYMTYPE, "a", "../outside"), (REGTYPE, "a/file")]),
        (REFUSED, [(LNKTYPE, "a", "../outside/file")]),
        (REFUSED, [(LNKTYPE, "a", "existing/file")]),
        (REFUSED, [(SYMTYPE, "a", file), (LNKTYPE, "b", "a")]),
        (REFUSED, [(SYMTYPE, "a", "b", {"linkpath": "x\0y"})]),
        (sdk.name_not_utf8, [(REGTYPE, "caf\udce9")]),
        (sdk.directory_in_the_way, [(REGTYPE, "a/b"), (SYMTYPE, "a", "../outside"), (REGTYPE, "a/file")]),
        (None, [(SYMTYPE, "a", file), (REGTYPE, "a")]),
        (None, [(DIRTYPE, "existing"), (REGTYPE, "existing/file")]),
        (None, [(SYMTYPE, ".", "../outside"), (REGTYPE, "file")]),
        (None, [(tarfile.CHRTYPE, "device"), (tarfile.FIFOTYPE, "fifo"), (REGTYPE, "last")]),
    ]
    damaged = [b"x" * 2000, archive_of([(REGTYPE, "a")])[:513]]

    errors = download_each(sdk, [*(archive_of(entries) for _, entries in cases), *damaged], tmp_path)

    assert errors == [error for error, _ in cases] + [REFUSED] * len(damaged)
    assert {path.name for path in (tmp_path / str(len(cases) - 1)).iterdir()} == {"existing", "last"}


def header(kind, size):
    """`size` is a number, or the twelve bytes of its field."""
    info = tarfile.TarInfo("a")
    info.type = kind
    block = bytearray(info.tobuf(tarfile.GNU_FORMAT))
    block[124:136] = size if isinstance(size, bytes) else tarfile.itn(size, 12, tarfile.GNU_FORMAT)
    block[148:155] = b"%06o\0" % tarfile.calc_chksums(block)[0]
    return bytes(block)


def test_an_archive_whose_headers_would_cost_without_bound_is_refused(sdk, tmp_path):
    file = archive_of([(REGTYPE, "b")])
    many_records = tarfile.TarInfo.create_pax_global_header({f"k{n}": "v" for n in range(100_000)})
    archives = [
        *(header(REGTYPE, size) + file for size in (-512, -1, 1 << 62, 1 << 80, b"\x81" * 12)),
        *(header(kind, 1 << 40) + file for kind in (tarfile.XHDTYPE, tarfile.GNUTYPE_LONGNAME)),
        *(archive_of([(REGTYPE, "a", "", {"size": size})]) for size in ("-512", "9" * 400)),
        header(tarfile.GNUTYPE_SPARSE, 0) + file,
        many_records + archive_of([(REGTYPE, "a", "", {"k": "v"})])[:1024] * 2000 + file,
    ]

    assert download_each(sdk, archives, tmp_path) == [REFUSED] * len(archives)


def test_random_archives_change_nothing_outside_their_target(sdk, tmp_path):
    choose = random.Random(0).choice
    names = ["a", "b", "a/file", "a/b", "b/file", "a/b/file", "existing", "existing/file", "."]
    links = [*names, "..", "../outside", "../../outside", "../outside/file"]
    kinds = [REGTYPE, DIRTYPE, SYMTYPE, SYMTYPE, LNKTYPE]
    archives = [
        archive_of((choose(kinds), choose(names), choose(links)) for _ in range(4)) for _ in range(150)
    ]

    assert {*download_each(sdk, archives, tmp_path)} == {None, REFUSED, sdk.directory_in_the_way}


@pytest.mark.parametrize("op", ["upload", "build"])
def test_it_leaves_out_what_the_python_sdk_does(sdk, op, tmp_path):
    """That SDK's own tests compare it with Git and with Docker."""
    files = [
        "Dockerfile",
        "a.md",
        "B.MD",
        "b.py",
        "build",
        "docs/a.md",
        "docs/build/x",
        "docs/deep/keep.md",
        "[x]",
    ]
    patterns = [
        *(
            "*.md",
            "**/*.md",
            "!docs/a.md",
            "build/",
            "build",
            "/?.md",
            "docs",
            "!docs/*/keep.md",
            "docs/**",
            "*",
        ),
        *(
            "!docs",
            "!*.py",
            "**/build",
            "[^b-z].*",
            "\\[x]",
            "!*/",
            "!keep.md",
            "!docs/deep",
            "# b.py",
            "",
            "b.py  ",
        ),
    ]
    seeded = random.Random(0)
    jobs = []
    for number in range(100):
        text = seeded.choice(["", "\ufeff"]) + seeded.choice(["\n", "\r\n"]).join(seeded.sample(patterns, 3))
        for name in files:
            (tmp_path / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / str(number) / name).touch()
        (tmp_path / str(number) / ".dockerignore").write_bytes(text.encode())
        jobs.append(
            {
                "op": op,
                "archive": tmp_path / f"{number}.tar",
                "directory": tmp_path / str(number),
                "exclude": text,
            }
        )

    assert {*sdk.perform(jobs)} == {None}

    read = Exclusions.from_patterns if op == "upload" else Exclusions.from_dockerignore
    for job in jobs:
        expected = [
            path.relative_to(job["directory"]) for path, _ in walk(job["directory"], read(job["exclude"]))
        ]
        with tarfile.open(job["archive"]) as tar:
            assert sorted(tar.getnames()) == sorted(map(str, expected)), job["exclude"]


@pytest.mark.parametrize("op", ["upload", "build"])
def test_a_pattern_is_no_regular_expression_and_never_backtracks(sdk, op, tmp_path):
    kept, left_out = ["a" * 60, "a/" * 50 + "b"], ["(auth)/key", "c++", "x|y", "constructor", "prod.env"]
    stars = ["!" + "*" * 60 + "x", "*a" * 20 + "x", "a/" + "**/" * 30 + "x", "**/a/" * 15 + "x"]
    text = "\n".join([*stars, *left_out[:-1], "**.env", ".dockerignore", "Dockerfile"])
    for name in (*kept, *left_out, "Dockerfile", ".dockerignore"):
        (path := tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    job = {"op": op, "archive": tmp_path / "sent.tar", "directory": tmp_path / "source", "exclude": text}

    assert sdk.perform([job]) == [None]

    with tarfile.open(job["archive"]) as tar:
        assert {member.name for member in tar if member.isfile()} == {*kept}
