"""An image's reference, and all that its registry answers: challenges, redirects, tokens and manifests.

The real `Repository` and `Transport` run on a stand-in for aiohttp's session, so nothing is dialled.
"""

import asyncio
import json
import re
import ssl
from pathlib import Path
from unittest import mock

from multidict import CIMultiDict

from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.images import manifests, pulling, registry
from sandkeeper_server.providers.images.failures import Forbidden, NotFound, Unavailable
from sandkeeper_server.providers.images.references import Reference
from sandkeeper_server.providers.images.settings import ImageSettings
from sandkeeper_server.providers.images.transport import Transport

DIGEST = "sha256:" + "a" * 64


def _document(**fields):
    return b"200|" + json.dumps(fields, separators=(",", ":")).replace(DIGEST, "@").encode()


_BLOB = {"digest": DIGEST, "size": 1}
_IMAGE = b"\n".join(
    (
        _document(config=_BLOB | {"mediaType": manifests.CONFIG_MEDIA_TYPES[0]}, layers=[_BLOB]),
        _document(os="linux", config={"Env": ["A=b"], "User": "u"}, rootfs={"diff_ids": [DIGEST]}),
    )
)
# After the reference, each line is an answer: `STATUS|HEADER: VALUE|...|BODY`. In a body, `@` is a digest.
SEEDS = [
    b"debian:12-slim\n" + _IMAGE,
    b"[2001:db8::1]:5000/a/b_c@%s\n" % DIGEST.encode() + _IMAGE,
    b'Registry.test:443/a--b:v1\n401|WWW-Authenticate: Bearer realm="https://auth.test/t?a=b",service=s|\n'
    b'200|{"token":"t"}\n' + _IMAGE,
    b"localhost/a\n401|WWW-Authenticate: Basic|\n307|Location: https://store.test/x%2f?s=1|\n" + _IMAGE,
    b"a.test/b\n" + _document(manifests=[_BLOB | {"platform": {"os": "linux"}}]) + b"\n" + _IMAGE,
    b"a.test/b\n302|Location: ../x|\n" + _IMAGE,
]
TOKENS = [
    b"\n429|Retry-After: 1|",
    b"//",
    b"[",
    b"]",
    b":99999",
    b"xn--",
    b"u:p@",
    b"\\u0000",
    b"\\ud800",
    b"%",
]
LOGIN = {"username": "me", "password": "secret"}
SETTINGS = ImageSettings(insecure_registries=["plain.test", "10.0.0.0/8"])
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_loop = asyncio.new_event_loop()


class Registry:
    def __init__(self, answers):
        self._answers = iter(answers)
        self.logins_sent_to = set()
        self.realms = ""

    async def request(self, method, url, *, headers, **_):
        assert all(value.isprintable() for value in headers.values())
        if headers.get("Authorization", "").startswith("Basic"):
            self.logins_sent_to.add(url.raw_host)
        answer = Answer(url, next(self._answers, b"404|"))
        # A URL's parser drops these characters.
        self.realms += re.sub(r"[\t\r]", "", "".join(answer.headers.getall("WWW-Authenticate", ())))
        return answer


class Answer:
    def __init__(self, url, line):
        status, *headers, body = (line + b"|" * (b"|" not in line)).split(b"|")
        self.url, self.content = url, self
        self.status = int(status) if re.fullmatch(rb"\d{3}", status) else 500
        pairs = (header.decode(errors="surrogateescape").partition(": ") for header in headers)
        self.headers = CIMultiDict((name, value) for name, _, value in pairs)
        self._body = body.replace(b"@", DIGEST.encode())

    async def iter_any(self):
        yield self._body

    def release(self):
        pass

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass


def check(data):
    name, *answers = data.split(b"\n")
    try:
        reference = Reference.parse(name.decode(errors="replace"))
    except ProviderError:
        return False
    assert not {"", ".", ".."} & set(reference.repository.split("/"))
    if len(str(reference)) <= 512:
        assert str(Reference.parse(str(reference))) == str(reference)
    try:
        image = _loop.run_until_complete(_plan(reference, Registry(answers))).image
    except (manifests.BadImage, Forbidden, NotFound, Unavailable) as error:
        assert "secret" not in str(error) or b"secret" in data
        return False
    assert all(layer.parent == Path("/layers") for layer in image.layers)
    assert b"\0" not in "".join((*image.env, *image.env.values(), image.user, image.workdir)).encode()
    return True


async def _plan(reference, session):
    # No mutation would keep a digest right, and a retry would only wait.
    with (
        mock.patch.multiple("aiohttp", ClientSession=lambda **_: session, TCPConnector=lambda **_: None),
        mock.patch.object(manifests, "digest_of", lambda content, like=DIGEST: like),
        mock.patch.object(registry, "RETRY_PAUSES", ()),
    ):
        repository = registry.Repository(reference, LOGIN, Transport(SETTINGS, None, TLS), print)
        try:
            return await pulling.plan(repository, reference.digest or reference.tag, Path("/layers"), 1 << 30)
        finally:
            for host in session.logins_sent_to:
                assert host.lower() in f"{reference.host} {session.realms}".lower(), (
                    "a stranger got the login"
                )
