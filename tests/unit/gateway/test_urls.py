import pytest
from pydantic import ValidationError

from sandkeeper_server.errors import StartupError
from sandkeeper_server.gateway.ports.urls import PortUrls, listen
from sandkeeper_server.gateway.settings import GatewaySettings


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({}, "http://abc.localhost:4000"),
        ({"gateway_domain": "*.Boxes.Example.", "gateway_scheme": "HTTPS"}, "https://abc.boxes.example"),
        ({"gateway_public_port": 80}, "http://abc.localhost"),
        ({"gateway_scheme": "https", "gateway_public_port": 8443}, "https://abc.localhost:8443"),
    ],
)
def test_a_url_follows_the_settings(settings, url):
    assert PortUrls.of(GatewaySettings(**settings), 4000).url("abc") == url


def test_a_token_is_the_one_label_below_the_domain():
    urls = PortUrls("http", "localhost", 4000)
    assert {urls.token(host) for host in ("abc.localhost", "ABC.Localhost.:80")} == {"abc"}
    others = ("", "localhost", "x.abc.localhost", "abc.localhost.test", "abc.notlocalhost", "[::1]:80")
    assert {urls.token(host) for host in others} == {None}


def test_a_free_port_is_taken_again_unless_somebody_else_has_it(tmp_path):
    with listen(GatewaySettings(), tmp_path) as first:
        address = first.getsockname()
    with listen(GatewaySettings(), tmp_path) as again, listen(GatewaySettings(), tmp_path) as other:
        assert again.getsockname() == address != other.getsockname()
        with pytest.raises(StartupError, match="gateway_listen"):
            listen(GatewaySettings(gateway_listen=f"127.0.0.1:{address[1]}"), tmp_path)


def test_an_address_without_a_port_is_refused():
    with pytest.raises(ValidationError, match="HOST:PORT"):
        GatewaySettings(gateway_listen="localhost")
