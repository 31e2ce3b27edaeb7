"""Pulls from Debian's docker-registry, and from a stand-in for the registries that misbehave."""

import asyncio
import json
import random
import shutil
from contextlib import contextmanager

import pytest
from aiohttp import web

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.images.manifests import ARCHITECTURE
from tests.harness.layers import file, layer
from tests.harness.provider_driver import patience
from tests.harness.registry import DOCKER, IDENTITY_TOKEN, LOGIN, OCI, running_registry, server_tls

SMALL = layer(file("name", b"small"))
LARGE = layer(file("data", random.Random(0).randbytes(1 << 20)))


@contextmanager
def refused(reason, match):
    with pytest.raises(ProviderError, match=match) as caught:
        yield
    assert caught.value.reason.name == reason


@pytest.fixture
def log_in(tmp_path, open_store, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return lambda auths: (tmp_path / "config.json").write_text(json.dumps({"auths": auths}))


@pytest.fixture
async def stand_in(image_registry):
    """Starts servers of the registry's images. `interfere` may answer a request in their place."""
    runners = []

    async def start(interfere=None, *, tls=True):
        requests = []

        async def handle(request):
            requests.append(request)
            _, _, name, _, wanted = request.path.split("/")
            content = image_registry.storage.read(name, wanted)
            response = await interfere(request, content) if interfere else None
            return web.Response(body=content) if response is None else response

        runners.append(web.ServerRunner(web.Server(handle), shutdown_timeout=0.01))
        await runners[-1].setup()
        context = server_tls(image_registry.directory) if tls else None
        await web.TCPSite(runners[-1], "127.0.0.1", 0, ssl_context=context).start()
        return f"127.0.0.1:{runners[-1].addresses[0][1]}", requests

    image_registry.publish(LARGE, name="large", compression="plain")
    yield start
    for runner in runners:
        await runner.cleanup()


@pytest.mark.parametrize(("types", "compression"), [(DOCKER, "gzip"), (OCI, "zstd"), (OCI, "plain")])
async def test_an_index_leads_to_this_platforms_image(store, image_registry, types, compression):
    storage, entries, name = image_registry.storage, [], f"index-{compression}"
    config = {"Env": ["A=b=c", "EMPTY=", "broken"], "User": "app", "WorkingDir": "/app"}
    for platform in (
        {"os": "unknown", "architecture": "unknown"},
        {"os": "windows", "architecture": ARCHITECTURE},
        {"os": "linux", "architecture": ARCHITECTURE, "variant": "v99"},
        {"os": "linux", "architecture": ARCHITECTURE},
    ):
        added = storage.add_image(
            name, [SMALL], types=types, compression=compression, config=config, **platform
        )
        entries.append(added | {"platform": platform})
    index = storage.add_manifest(name, "latest", types["index"], {"manifests": entries})
    storage.add_manifest(name, "foreign", types["index"], {"manifests": entries[:2]})
    reference = f"{image_registry.address}/{name}"

    image = await store.pull(reference, patience())

    assert (image.digest, image.user, image.workdir) == (entries[-1]["digest"], "app", "/app")
    assert image.env == {"A": "b=c", "EMPTY": ""}
    assert (image.layers[0] / "name").read_text() == "small"
    assert image == store.get(image.digest) == await store.pull(f"{reference}@{index['digest']}", patience())
    with refused("IMAGE_NOT_FOUND", "only: unknown/unknown, windows/"):
        await store.pull(f"{reference}:foreign", patience())
    with refused("IMAGE_NOT_FOUND", "it is for windows/"):
        await store.pull(f"{reference}@{entries[1]['digest']}", patience())


async def test_a_missing_image_or_login_is_image_not_found(store, image_registry, log_in):
    reference = image_registry.publish(SMALL)
    with refused("IMAGE_NOT_FOUND", "401.*docker login"):
        await store.pull(reference, patience())
    log_in({image_registry.address: {"auth": LOGIN}})
    with refused("IMAGE_NOT_FOUND", "404"):
        await store.pull(f"{reference}:missing", patience())
    with refused("INVALID_ARGUMENT", "spec.image"):
        await store.pull(f"{reference}/../other", patience())


async def test_tokens_are_got_with_a_password_an_identity_token_or_nothing(
    store, log_in, tmp_path, monkeypatch
):
    monkeypatch.delenv("SSL_CERT_FILE")
    (own := tmp_path / "registry").mkdir()
    with running_registry(own, auth="token") as registry:
        log_in({})
        with refused("PROVIDER_FAILED", "certificate verify failed.*SSL_CERT_FILE"):
            await store.pull(registry.publish(SMALL), patience())
        (trusted := tmp_path / "certs.d" / registry.address).mkdir(parents=True)
        shutil.copy(own / "sandkeeper.crt", trusted / "ca.crt")

        await store.pull(registry.publish(SMALL, name="public/open"), patience())
        with refused("IMAGE_NOT_FOUND", "401"):
            await store.pull(registry.publish(SMALL), patience())
        for login in ({"auth": LOGIN}, {"identitytoken": IDENTITY_TOKEN}):
            log_in({registry.address: login})
            await store.pull(registry.publish(SMALL), patience())

    assert len(store.stored()[0].references) == 3


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:7f00:1]", "0x7f.1", "127.1"])
async def test_a_private_address_is_not_dialled(open_store, stand_in, host):
    address, requests = await stand_in()

    with pytest.raises(ProviderError, match=r"registry_allowed_networks|malformed"):
        await open_store(registry_allowed_networks=[]).pull(
            f"{address.replace('127.0.0.1', host)}/large", patience()
        )

    assert requests == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [("https://127.0.0.2:{}/", "registry_allowed_networks"), ("http://127.0.0.1:{}/", "insecure_registries")],
)
@pytest.mark.parametrize("status", [307, 401])
async def test_redirects_and_token_servers_pass_the_same_checks(store, stand_in, status, url, cause):
    async def point_away(request, _):
        target = url.format(request.url.port)
        return web.Response(
            status=status, headers={"Location": target, "WWW-Authenticate": f'Bearer realm="{target}"'}
        )

    address, requests = await stand_in(point_away)

    with refused("IMAGE_NOT_FOUND", cause):
        await store.pull(f"{address}/large", patience())

    assert len(requests) == 1


@pytest.mark.parametrize("is_prying", [False, True])
async def test_a_login_does_not_follow_a_redirect(store, stand_in, log_in, is_prying):
    async def pry(request, _):
        return web.Response(status=401, headers={"WWW-Authenticate": f'Bearer realm="{request.url}"'})

    async def redirect(request, _):
        if request.headers.get("Authorization") != f"Basic {LOGIN}":
            return web.Response(status=401, headers={"WWW-Authenticate": "Basic"})
        return web.Response(status=307, headers={"Location": f"https://{other}{request.path}?key=a%2Fb%3A"})

    other, requests = await stand_in(pry if is_prying else None)
    address, _ = await stand_in(redirect)
    log_in({address: {"auth": LOGIN}, other: {"auth": LOGIN}})

    if is_prying:
        with refused("IMAGE_NOT_FOUND", "401"):
            await store.pull(f"{address}/large", patience())
    else:
        await store.pull(f"{address}/large", patience())

    assert len(requests) == (1 if is_prying else 3)
    assert not any("Authorization" in request.headers for request in requests)
    assert all(request.raw_path.endswith("?key=a%2Fb%3A") for request in requests)


@pytest.mark.parametrize("host", ["127.0.0.1:99999", "[:::]:1", "127..0.1", "a" * 70 + ".localhost"])
async def test_a_malformed_address_is_named_as_the_cause(store, host):
    with refused("PROVIDER_FAILED", "address of the registry"):
        await store.pull(f"{host}/image", patience())


async def test_plain_http_is_only_for_insecure_registries(open_store, stand_in):
    address, requests = await stand_in(tls=False)
    with refused("PROVIDER_FAILED", "insecure_registries"):
        await open_store(insecure_registries=["127.0.0.1:1"]).pull(f"{address}/large", patience())
    assert requests == []

    for entry in (address, "127.0.0.1", "127.0.0.0/8"):
        await open_store(insecure_registries=[entry]).pull(f"{address}/large", patience(), refresh=True)


async def test_failures_are_retried_and_a_broken_download_goes_on(store, stand_in):
    seen = set()

    async def fail_once(request, content):
        is_first = request.path not in seen
        seen.add(request.path)
        if content != LARGE:
            return web.Response(status=503) if is_first else None
        if not is_first:
            return web.Response(status=206, body=content[request.http_range])
        response = web.StreamResponse(headers={"Content-Length": str(len(content))})
        await response.prepare(request)
        await response.write(content[:500_000])
        request.transport.close()
        return response

    address, requests = await stand_in(fail_once)

    image = await store.pull(f"{address}/large", patience())

    assert (image.layers[0] / "data").stat().st_size == 1 << 20
    assert len(requests) == 6
    assert 0 < requests[-1].http_range.start <= 500_000


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        (b'"layers": [', lambda content: content + b" ", "another digest"),
        (b'"rootfs"', lambda content: content + b" ", "another digest"),
        (LARGE[:600], lambda content: content[:-1] + b"x", "another digest"),
        (LARGE[:600], lambda content: content * 2, "larger than its manifest says"),
        (b'"layers": [', lambda content: content + b" " * (4 << 20), "over 4 MiB"),
    ],
    ids=["manifest", "config", "layer", "endless layer", "endless manifest"],
)
async def test_content_that_is_not_what_was_asked_for_is_refused(
    store, stand_in, image_registry, trees, part, change, cause
):
    async def tamper(_, content):
        return web.Response(body=change(content)) if part in content else None

    address, _ = await stand_in(tamper)
    digest = image_registry.storage.add_image("large", [LARGE], compression="plain")["digest"]

    with refused("PROVIDER_FAILED", cause):
        await store.pull(f"{address}/large@{digest}", patience())

    assert trees() == set()


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (b"<html>", "malformed"),
        (b'{"schemaVersion": 1, "fsLayers": []}', "schema 2"),
        (b'{"config": {"digest": "sha256:../../x", "size": 1}}', "config.digest"),
    ],
)
async def test_what_is_no_image_is_refused_by_name(store, stand_in, manifest, cause):
    async def answer(*_):
        return web.Response(body=manifest)

    address, _ = await stand_in(answer)
    with refused("PROVIDER_FAILED", cause):
        await store.pull(f"{address}/large", patience())


async def test_callers_share_one_pull_and_may_leave_it(store, stand_in):
    asked, go_on, lines = asyncio.Event(), asyncio.Event(), []

    async def hold_back(*_):
        asked.set()
        await go_on.wait()

    address, requests = await stand_in(hold_back)
    hasty = asyncio.create_task(store.pull(f"{address}/large", Deadline.after(1)))
    leaving = asyncio.create_task(store.pull(f"{address}/large:latest", patience()))
    staying = asyncio.create_task(store.pull(f"{address}/large", patience(), lines.append))
    await asked.wait()
    with pytest.raises(DeadlineExceeded, match="image"):
        await hasty
    leaving.cancel()
    go_on.set()

    image = await staying

    assert image == await store.pull(f"{address}/large", patience())
    assert len(requests) == 3
    assert lines[-3:] == [
        "layer 1 of 1: downloading 1.1 MB",
        "layer 1 of 1: unpacking",
        f"pulled {address}/large:latest as {image.digest}",
    ]
