"""The small parsers: amounts, cursors, page tokens, hosts, mounts, sudo's arguments and terminal colours."""

import math
from contextlib import suppress

import typer
from pydantic import TypeAdapter, ValidationError

from sandkeeper._wire import encoding
from sandkeeper.cli import values as command_line
from sandkeeper.console import ansi
from sandkeeper.options import parse_mount
from sandkeeper_guest.files.listing import Bookmark
from sandkeeper_guest.sudo import arguments as sudo
from sandkeeper_server import units
from sandkeeper_server.errors import InvalidArgument
from sandkeeper_server.events.cursors import Cursors
from sandkeeper_server.net import hosts
from sandkeeper_server.store import listing

CURSORS = Cursors("deployment")
_SECONDS, _BYTES = TypeAdapter(units.Seconds), TypeAdapter(units.Bytes)


def _setting_seconds(text):
    seconds = _SECONDS.validate_python(text)
    assert 0 <= seconds < math.inf
    with suppress(typer.BadParameter):
        assert command_line.seconds(text) == seconds, "the command line reads it differently"


def _setting_bytes(text):
    assert _BYTES.validate_python(text) >= 0


def _option_seconds(text):
    assert 0 <= command_line.seconds(text) < math.inf


def _option_bytes(text):
    assert encoding.byte_count("size", text, warn=lambda _: None) >= 0


def _cursor(text):
    if (position := CURSORS.decode("tenant", text)) is not None:
        assert CURSORS.encode("tenant", position) == text.strip()


def _page_token(text):
    if text:
        assert listing._decode(listing._encode(*listing._decode(text))) == listing._decode(text)


def _bookmark(text):
    bookmark = Bookmark.parse(text)
    assert vars(Bookmark.parse(str(bookmark))) == vars(bookmark)


def _allowed_host(text):
    """It is stored in its canonical form, which is parsed again for each connection."""
    assert hosts.HostPattern.parse(hosts.host_pattern(text)) == hosts.HostPattern.parse(text)


def _credential_host(text):
    destination = hosts.https_destination(text)
    assert hosts.https_destination(hosts.https_host(*destination)) == destination


def _mount(text):
    mount = parse_mount(text)
    assert mount.path


def _sudo(text):
    words = text.split(" ")
    argv = sudo.parse(words).argv
    assert argv == words[len(words) - len(argv) :]


def _colours(text):
    spans = ansi.spans(text, 5)
    assert len(spans) <= 6
    assert not any("\x1b" in span.text for span in spans)


# Each with the error that it declares, and a valid text.
PARSERS = [
    (_setting_seconds, ValidationError, "1h 30.5min"),
    (_setting_bytes, ValidationError, "1.5 GiB"),
    (_option_seconds, typer.BadParameter, "2d4ms"),
    (_option_bytes, ValueError, "512MiB"),
    (_cursor, InvalidArgument, CURSORS.encode("tenant", 7)),
    (_page_token, InvalidArgument, listing._encode(1.5, "ab" * 16)),
    (_bookmark, (), "name\0index\x0012\x0034"),
    (_allowed_host, ValueError, "*.Bücher.test.:443"),
    (_allowed_host, ValueError, "[2001:db8::/32]:22"),
    (_credential_host, ValueError, "[::ffff:10.0.0.1]:8443"),
    (_mount, ValueError, "./data:/data:ro"),
    (_sudo, sudo.UsageError, "-Hu root --preserve-env=A B=c -- ls -l"),
    (_colours, (), "a\r\x1b[1;38;5;2mb\x1b]0;title\x07\x1b[0m"),
]
# The first byte picks the parser.
SEEDS = [bytes([number]) + text.encode() for number, (_, _, text) in enumerate(PARSERS)]
TOKENS = [
    b"9" * 64,
    b"9" * 320,
    b"1e9",
    b"xn--",
    *(symbol.encode() for symbol in "\u0663\u00b2\u3002\u00df\u2024"),
]


def check(data):
    parse, declared, _ = PARSERS[sum(data[:1]) % len(PARSERS)]
    try:
        parse(data[1:].decode(errors="replace"))
    except declared:
        return False
    return True
