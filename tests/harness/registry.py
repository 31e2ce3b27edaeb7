"""Debian's docker-registry on loopback, with TLS and a login, and images to put in it.

def test_...(start_server, bash_image):
    server = start_server(env=bash_image.env, **bash_image.settings)
    server.create(provider="local", image=bash_image.reference)
"""

import base64
import gzip
import hashlib
import json
import re
import shutil
import ssl
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
import zstandard
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from sandkeeper_server.admin.certificate import make_certificate
from sandkeeper_server.providers.images.manifests import ARCHITECTURE
from tests.harness import docker_images, layers
from tests.harness.waiting import wait_for

LOGIN = base64.b64encode(b"tester:test-password").decode()
IDENTITY_TOKEN = "test-identity"
_HTPASSWD = "tester:$2b$04$TzvyyttEMpnbSGP1BJj6qe30M/OwFA6mByvBTaxhxeEqEvOqLqnuO\n"  # LOGIN, by bcrypt.

OCI = {
    "index": "application/vnd.oci.image.index.v1+json",
    "manifest": "application/vnd.oci.image.manifest.v1+json",
    "config": "application/vnd.oci.image.config.v1+json",
    "gzip": "application/vnd.oci.image.layer.v1.tar+gzip",
    "zstd": "application/vnd.oci.image.layer.v1.tar+zstd",
    "plain": "application/vnd.oci.image.layer.v1.tar",
}
DOCKER = {
    "index": "application/vnd.docker.distribution.manifest.list.v2+json",
    "manifest": "application/vnd.docker.distribution.manifest.v2+json",
    "config": "application/vnd.docker.container.image.v1+json",
    "gzip": "application/vnd.docker.image.rootfs.diff.tar.gzip",
}
_COMPRESS = {"gzip": lambda tar: gzip.compress(tar, 1, mtime=0), "zstd": zstandard.compress, "plain": bytes}


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Storage:
    """Images are written straight into the registry's files, so it serves even those it would refuse."""

    def __init__(self, directory):
        self.directory = directory
        self._root = directory / "docker/registry/v2"

    def add_image(self, name, tars, *, tag="latest", types=OCI, compression="gzip", **config):
        """Returns the manifest's descriptor. Other keywords go into the image's config."""
        rootfs = {"type": "layers", "diff_ids": [digest_of(tar) for tar in tars]}
        config = {"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs} | config
        manifest = {
            "config": self._add_blob(name, types["config"], json.dumps(config).encode()),
            "layers": [self._add_blob(name, types[compression], _COMPRESS[compression](tar)) for tar in tars],
        }
        return self.add_manifest(name, tag, types["manifest"], manifest)

    def add_manifest(self, name, tag, media_type, fields):
        content = json.dumps({"schemaVersion": 2, "mediaType": media_type} | fields).encode()
        descriptor = self._add_blob(name, media_type, content, "_manifests/revisions")
        _write(self._tag(name, tag), descriptor["digest"].encode())
        return descriptor

    def blob(self, digest):
        return self._root / "blobs/sha256" / digest[7:9] / digest[7:] / "data"

    def read(self, name, tag_or_digest):
        is_digest = ":" in tag_or_digest
        return self.blob(
            tag_or_digest if is_digest else self._tag(name, tag_or_digest).read_text()
        ).read_bytes()

    def _tag(self, name, tag):
        return self._root / "repositories" / name / "_manifests/tags" / tag / "current/link"

    def _add_blob(self, name, media_type, content, kind="_layers"):
        digest = digest_of(content)
        _write(self.blob(digest), content)
        _write(self._root / "repositories" / name / kind / "sha256" / digest[7:] / "link", digest.encode())
        return {"mediaType": media_type, "digest": digest, "size": len(content)}


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


class Registry:
    def __init__(self, directory, storage, address):
        self.directory, self.storage, self.address = directory, storage, address
        self.env = {"DOCKER_CONFIG": str(directory), "SSL_CERT_FILE": str(directory / "sandkeeper.crt")}
        self.settings = {"registry_allowed_networks": ["127.0.0.1"]}
        (directory / "config.json").write_text(json.dumps({"auths": {address: {"auth": LOGIN}}}))

    def publish(self, *tars, name=None, **options):
        """Returns the reference."""
        name = name or uuid.uuid4().hex
        self.storage.add_image(name, tars, **options)
        return f"{self.address}/{name}"

    def log(self):
        return (self.directory / "log").read_text()


@contextmanager
def running_registry(directory, storage=None, *, tls=True, auth="basic", beside=lambda *argv: argv):
    """`auth` is "basic", "token" or None. `beside` wraps the command line, to run it in a namespace."""
    if not shutil.which("docker-registry"):
        pytest.skip("docker-registry is not installed")
    storage = storage or Storage(directory / "storage")
    make_certificate(["127.0.0.1", "localhost"], directory)
    certificate, key = str(directory / "sandkeeper.crt"), str(directory / "sandkeeper.key")
    (directory / "htpasswd").write_text(_HTPASSWD)
    with _token_server(directory) as realm:
        ways = {
            "basic": {"htpasswd": {"realm": "test", "path": str(directory / "htpasswd")}},
            "token": {
                "token": {"realm": realm, "service": "test", "issuer": "test", "rootcertbundle": certificate}
            },
        }
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(storage.directory)}},
            "http": {"addr": "127.0.0.1:0"}
            | ({"tls": {"certificate": certificate, "key": key}} if tls else {}),
        } | ({"auth": ways[auth]} if auth else {})
        (directory / "registry.json").write_text(json.dumps(config))
        argv, log = beside("docker-registry", "serve", directory / "registry.json"), directory / "log"
        with log.open("wb") as output, subprocess.Popen(argv, stdout=output, stderr=output) as process:
            try:
                listening = wait_for(lambda: re.search(r"listening on ([\d.:]+)", log.read_text()))
                yield Registry(directory, storage, listening[1])
            finally:
                process.terminate()


@contextmanager
def _token_server(directory):
    """Yields its URL. It grants what is asked to LOGIN and IDENTITY_TOKEN, and to anyone under public/."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = dict(parse_qsl(urlsplit(self.path).query))
            self._grant("token", asked, self.headers["Authorization"] == f"Basic {LOGIN}")

        def do_POST(self):
            asked = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            self._grant("access_token", asked, asked["refresh_token"] == IDENTITY_TOKEN)

        def _grant(self, field, asked, is_known):
            kind, name, action = asked["scope"].split(":")
            actions = [action] if is_known or name.startswith("public/") else []
            access = [{"type": kind, "name": name, "actions": actions}]
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({field: _signed(directory, asked["service"], access)}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = server_tls(directory).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}/token"
        finally:
            server.shutdown()


def server_tls(directory):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "sandkeeper.crt", directory / "sandkeeper.key")
    return context


def _signed(directory, service, access):
    """A JSON web token, signed with the registry's own key."""

    def encoded(content):
        return base64.urlsafe_b64encode(content).rstrip(b"=")

    key = serialization.load_pem_private_key((directory / "sandkeeper.key").read_bytes(), None)
    certificate = x509.load_pem_x509_certificate((directory / "sandkeeper.crt").read_bytes())
    chain = [base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()]
    claims = {"iss": "test", "aud": service, "exp": int(time.time()) + 600, "access": access}
    parts = ({"typ": "JWT", "alg": "ES256", "x5c": chain}, claims)
    message = b".".join(encoded(json.dumps(part).encode()) for part in parts)
    numbers = utils.decode_dss_signature(key.sign(message, ec.ECDSA(hashes.SHA256())))
    return (message + b"." + encoded(b"".join(number.to_bytes(32) for number in numbers))).decode()


@dataclass(frozen=True)
class ServedImage:
    reference: str
    env: dict
    settings: dict
    """With `env`, what a server needs in order to pull it."""


@pytest.fixture(scope="session")
def image_registry():
    """One registry for the run. A server that is another user can read its certificate and login."""
    with tempfile.TemporaryDirectory(prefix="sk-registry-") as directory:
        Path(directory).chmod(0o755)
        with running_registry(Path(directory)) as registry:
            yield registry


@pytest.fixture(scope="session")
def bash_image(image_registry):
    return publish_bash_image(image_registry)


def publish_bash_image(registry):
    """Debian's essential packages, with the users root, app and nobody, and ENV FROM_IMAGE=yes."""
    env = ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "FROM_IMAGE=yes"]
    tars = layers.written_by(docker_images.write_debian), layers.layer(layers.file("etc/layer", b"second\n"))
    reference = registry.publish(*tars, name="debian", compression="zstd", config={"Env": env})
    return ServedImage(reference, registry.env, registry.settings)
