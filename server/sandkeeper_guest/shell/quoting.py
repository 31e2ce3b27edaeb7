"""Text as bash reads it."""


def quote(text: bytes | str) -> bytes:
    """One word, on one line, that stands for exactly `text`."""
    if isinstance(text, str):
        text = text.encode(errors="surrogateescape")
    return b"$'" + text.replace(b"\\", b"\\\\").replace(b"'", b"\\'").replace(b"\n", b"\\n") + b"'"


def is_variable_name(name: str) -> bool:
    return name.isascii() and name.isidentifier()


def export(name: str, value: str) -> bytes:
    # Unset first, so that the value is not evaluated as that of an integer, or stored in an array.
    word = name.encode()
    return rb"\builtin unset -v %b && \builtin export %b=%b" % (word, word, quote(value))


def change_directory(path: bytes | str) -> bytes:
    """Neither CDPATH nor the name `-` has a meaning here."""
    word = quote(path)
    return rb"\builtin cd " + (word if word.startswith(b"$'/") else b"./" + word)
