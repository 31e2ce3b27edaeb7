"""Turns a fuzzer's input into a tar. Mutating a tar itself would seldom get past a header's checksum.

Each line is one header, `TYPE NAME TEXT MODE SIZE TIME TAIL`, of which any may be missing or nonsense. TEXT
is a link's target, a file's content, or an extended header's `KEY=VALUE,...`, where `;` stands for a comma.
TAIL overwrites the header from its owner's name on, which is where the old sparse format has its map.
"""

_BLOCK = 512
_WITH_RECORDS = (b"x", b"g", b"X")
_WITHOUT_CONTENT = (b"1", b"2", b"3", b"4", b"5", b"6")

SEEDS = [
    b"5 d - 755\n0 d/a hello 644\n2 l d\n1 h d/a\n0 ./d/e/f x 4755\n6 pipe",
    b"x p path=long/name,mtime=1.5,uid=7,size=1,SCHILY.xattr.user.a=b\n0 short x\nL n d/other\n0 o x",
    b"2 up ../outside\n2 far @\n0 up x\n0 far x\nK n d/target\n2 l t\n5 d - 500\n0 d/a x",
    b"0 first x 644 1 1\nx p size=1,mtime=2 644\n0 second x 644 1 1\nL n third 644 5\n0 t x",
    b"0 a 1\n0 a 2\n1 b a\n2 c a\n1 e c",
]
TOKENS = [
    *(b"../", b"/", b"@", b"outside", b"/kept", b"\n0 ", b"\n1 ", b"\n2 ", b"\n5 ", b"\nx p ", b"\nS "),
    *(b"path=", b"linkpath=", b"size=", b"mtime=", b"uid=", b"hdrcharset=BINARY", b"nan", b"inf", b"1e99"),
    *(b"-1", b"-1000", b"77777777777", b"-1536", b"99999999999", b"\xff" * 12, b"\x80" + b"\x7f" * 11),
    *(b"GNU.sparse.map=0;1", b"GNU.sparse.size=", b"GNU.sparse.realsize=", b"GNU.sparse.name="),
    b"GNU.sparse.major=1,GNU.sparse.minor=0",
]


def build(description, outside):
    """An `@` stands for the path `outside`."""
    lines = description.replace(b"@", bytes(outside)).split(b"\n")
    return b"".join(_entry(*line.split(b" ", 6)) for line in lines) + bytes(2 * _BLOCK)


def _entry(kind, name=b"", text=b"", mode=b"644", size=b"", time=b"1", tail=b""):
    kind = kind[:1]
    content = b"" if kind in _WITHOUT_CONTENT else text.replace(b";", b"\n")
    if kind in _WITH_RECORDS:
        content = b"".join(_record(pair.replace(b";", b",")) for pair in text.split(b","))
    before = _fields(
        (name, 100), (mode, 8), (b"0", 8), (b"0", 8), (size or b"%o" % len(content), 12), (time, 12)
    )
    link = text if kind in (b"1", b"2") else b""
    after = _fields((kind, 1), (link, 100), (b"ustar\x0000", 8), (tail, 247))
    checksum = b"%06o\0 " % sum(before + b" " * 8 + after)
    return before + checksum + after + content + bytes(-len(content) % _BLOCK)


def _fields(*fields):
    return b"".join(value[:width].ljust(width, b"\0") for value, width in fields)


def _record(pair):
    """Its length counts its own digits."""
    rest = b" %s\n" % pair
    return b"%d%s" % (len(rest) + len(str(len(rest) + len(str(len(rest))))), rest)
