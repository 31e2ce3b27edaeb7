import pytest

from sandkeeper_server.gateway.egress.hosts import allows, canonical_host, host_pattern
from sandkeeper_server.spec import Network, NetworkMode


def allowlist(*patterns):
    return Network(mode=NetworkMode.ALLOWLIST, allowed_hosts=tuple(map(host_pattern, patterns)))


@pytest.mark.parametrize(
    ("pattern", "host", "allowed"),
    [
        ("pypi.org", "pypi.org", True),
        (" PyPI.org.\r\n", "PYPI.ORG.", True),
        ("pypi.org", "files.pypi.org", False),
        ("pypi.org", "pypi.org.evil.test", False),
        ("*.github.com", "api.github.com", True),
        ("*.github.com", "a.b.github.com", True),
        ("*.github.com", "github.com", False),
        ("*.github.com", "evilgithub.com", False),
        ("bücher.example", "xn--bcher-kva.example", True),
        ("203.0.113.7", "203.0.113.7", True),
        ("2001:DB8:0::1", "[2001:db8::1]", True),
        ("*.113.7", "203.0.113.7", False),
    ],
)
def test_an_allowlist_matches_whole_labels(pattern, host, allowed):
    assert allows(allowlist(pattern), canonical_host(host)) is allowed


def test_only_the_allowlist_mode_reads_the_list():
    verdicts = {mode: allows(Network(mode=mode, allowed_hosts=("a.test",)), "b.test") for mode in NetworkMode}
    assert verdicts == {NetworkMode.NONE: False, NetworkMode.PUBLIC: True, NetworkMode.ALLOWLIST: False}
    assert not allows(Network(mode=NetworkMode.NONE, allowed_hosts=("a.test",)), "a.test")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "*.",
        "a.*.com",
        "*a.com",
        "https://pypi.org",
        "pypi.org:443",
        "a/b",
        "a b",
        "a..b",
        "a\0.b",
        "x" * 64,
    ],
)
def test_what_is_not_a_host_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match=r"such as pypi\.org"):
        host_pattern(text)
