"""Dockerfiles with their variables, and the patterns of .dockerignore and .gitignore."""

from sandkeeper.archives.ignoring import NO_RULE, Exclusions
from sandkeeper_server.builds.dockerfile import Config, Copy, MakeWorkdir, Run, plan
from sandkeeper_server.errors import Reason, SandkeeperError

IGNORE = b"#ignore\n"
SEEDS = [
    b"ARG V=12\nFROM debian:$V AS a\nENV A=1 B=\"x $A\" C='$y'\nRUN echo \\\n  $B\nFROM a\nUSER ${U:-me}\n",
    b'# escape=`\nFROM --platform=linux/amd64 a/b:c\nSHELL ["sh", "-c"]\nRUN ["a", "b"]\nWORKDIR /a/../b\n',
    b"FROM scratch AS s\nCOPY <<-A <<'B' /d/\n\tx $PATH\n\tA\ny\nB\nFROM x\nCOPY --from=s --chmod=644 a* .\n",
    b"FROM x\nARG G\nENV P=${PATH##*:} Q=${G%.*} R=${PATH//s?in/${G:+y}} S=${G:?no}\nADD --link a b\n",
    b'FROM x\nRUN <<E\n#!/bin/sh -e\nls\nE\nRUN cat <<E >f\nx\nE\nENV A b c\nCOPY --chown=1:2 ["a b", "c"]\n',
    IGNORE + b"*.md\n!README.md\n**/a/**/b\n/build/\n[a-c]?\\*\n[^x]*y*\n",
    IGNORE + b"**/a*\n!a/**/a/*\n",
]
TOKENS = [b"${", b"$G", b"<<", b"\\\n", b"--from=", b"\\u0000", b"**/", b"**", b"*a", b"[!", b"\r", b"../"]
PATHS = ("a", "README.md", "docs/a.md", "a/x/b", "a" * 60, "/".join("a" * 40))


def check(data):
    text = data.decode(errors="replace")
    read = _ignored if data.startswith(IGNORE) else _steps
    result = read(text)
    if "\r" not in text and not text.startswith("\ufeff"):
        assert read("\ufeff" + text.replace("\n", "\r\n")) == result, "saving it on Windows changed it"
    return result is not None


def _steps(text):
    try:
        stages = plan(text, build_args={"G": "a.tar.gz"}, target="", architecture="x86_64")
        steps = [step for stage in stages for step in stage.resolve(Config(env={"HOME": "/root"})).steps]
    except SandkeeperError as error:
        assert error.reason in (Reason.INVALID_ARGUMENT, Reason.LIMIT_EXCEEDED)
        assert str(error).isprintable()
        return None
    for step in steps:
        match step:
            case Run(argv=argv, env=env):
                assert argv
                assert b"\0" not in "".join((*argv, *env, *env.values())).encode()
                assert all(name and "=" not in name for name in env)
            case Copy(destination=path) | MakeWorkdir(path=path):
                assert path == "/" or (path[0] == "/" and not {"", ".", ".."} & set(path[1:].split("/")))
    return steps


def _ignored(text):
    verdicts = []
    for read in (Exclusions.from_dockerignore, Exclusions.from_patterns):
        try:
            rules = read(text)
        except ValueError:
            continue
        for path in PATHS:
            place = rules.deciding_rule(path, True, NO_RULE)
            verdicts.append((rules.excludes(place), rules.may_include_below(path, place)))
    return verdicts or None
