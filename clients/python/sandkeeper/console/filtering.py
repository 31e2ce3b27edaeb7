"""The filter above the list of sandboxes.

Spaces and commas part its terms, except between double quotes. There, two quotes stand for one.
"""

import re

from sandkeeper import SandboxInfo

_TERM = re.compile(r'(?:"[^"]*"?|[^\s,"])+')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"?')  # The last quote may not have been typed yet.


def terms(text: str) -> list[str]:
    return [_QUOTED.sub(lambda quoted: quoted[1].replace('""', '"'), term) for term in _TERM.findall(text)]


def label_term(key: str, value: str) -> str:
    """What to type to find the sandboxes with this label."""
    return f"{_quote(key)}={_quote(value)}"


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[\s,"]', text) else text


def matches(box: SandboxInfo, term: str) -> bool:
    """`KEY=VALUE` is a whole label. Any other term is a part of the id, the image or a label."""
    key, equals, value = term.partition("=")
    if equals:
        return key in box.labels and value in ("", box.labels[key])
    texts = (box.sandbox_id, box.spec.image, *box.labels, *box.labels.values())
    return term.lower() in "\n".join(texts).lower()
