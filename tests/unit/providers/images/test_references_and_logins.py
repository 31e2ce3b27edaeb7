import base64
import json
import os

import pytest

from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.images import logins, references


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda **config: (tmp_path / "config.json").write_text(json.dumps(config))


def login(text):
    return {"auth": base64.b64encode(text.encode()).decode()}


@pytest.mark.parametrize(
    "text", ["debian", "a/b__c-d:1.0_X", "Host.test:5000/a/b", "[::1]:5/a", "a@sha256:" + "0" * 64]
)
def test_references_are_accepted(text):
    assert references.is_reference(text)


@pytest.mark.parametrize(
    "text", ["", "Debian", "../containers/x", "a/../b", "r-/a", "a?all=1", "a b", "a\n", "a" * 600]
)
def test_what_could_change_an_engine_url_is_no_reference(text):
    assert not references.is_reference(text)


async def test_a_login_goes_only_to_its_own_registry(configure):
    assert await logins.credentials("debian") is None
    configure(auths={"https://index.docker.io/v1/": login("hub:p:w"), "one.test": {"identitytoken": "t"}})
    assert await logins.credentials("library/debian") == {"username": "hub", "password": "p:w"}
    assert await logins.credentials("one.test/a") == {"identitytoken": "t"}
    for elsewhere in ("one.test:5000/a", "one.test.two.test/a", "localhost/a"):
        assert await logins.credentials(elsewhere) is None


async def test_a_host_that_only_a_capital_marks_is_not_taken_for_docker_hub(configure):
    configure(auths={"https://index.docker.io/v1/": login("hub:secret")})
    reference = references.Reference.parse("Elsewhere/a")
    assert references.Reference.parse(str(reference)) == reference
    assert await logins.credentials(str(reference)) is None


async def test_a_credential_helper_is_asked_for_its_registry(configure, tmp_path):
    helper = tmp_path / "docker-credential-echo"
    helper.write_text("""#!/bin/sh\nprintf '{"Username": "%s", "Secret": "%s"}' "$1" "$(cat)"\n""")
    helper.chmod(0o755)
    configure(credHelpers={"one.test": "echo"}, credsStore="not-installed")
    assert await logins.credentials("one.test/a") == {"username": "get", "password": "one.test"}
    assert await logins.credentials("two.test/a") is None


async def test_an_empty_file_has_no_logins(configure, tmp_path):
    (tmp_path / "config.json").write_text("\n")
    assert await logins.credentials("debian") is None


async def test_a_broken_file_is_named_but_not_quoted(configure):
    configure(auths=["hunter2"])
    with pytest.raises(ProviderError, match=r"config\.json") as caught:
        await logins.credentials("debian")
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize(
    ("text", "host", "full"),
    [
        ("debian", "registry-1.docker.io", "docker.io/library/debian:latest"),
        ("index.docker.io/debian:12", "registry-1.docker.io", "docker.io/library/debian:12"),
        ("team/tool", "registry-1.docker.io", "docker.io/team/tool:latest"),
        ("Host.test:5000/a:b", "host.test:5000", "host.test:5000/a:b"),
        ("localhost/a:b@sha256:" + "0" * 64, "localhost", "localhost/a@sha256:" + "0" * 64),
    ],
)
def test_references_are_completed_as_docker_completes_them(text, host, full):
    reference = references.Reference.parse(text)
    assert (reference.host, str(reference)) == (host, full)
