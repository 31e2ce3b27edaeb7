import pytest

from sandkeeper._wire.endpoint import Endpoint
from sandkeeper_server.admin.certificate import make_certificate


@pytest.fixture
def certificate(tmp_path):
    make_certificate(["localhost"], tmp_path)
    return (tmp_path / "sandkeeper.crt").read_text()


@pytest.mark.parametrize(
    ("address", "target", "tls"),
    [
        ("", "127.0.0.1:50051", False),
        (" LocalHost:7\r\n", "localhost:7", False),
        ("[::1]:7", "[::1]:7", False),
        ("unix:/run/s.sock", "unix:/run/s.sock", False),
        ("sandboxes.example", "sandboxes.example:50051", True),
        ("10.0.0.5:7", "10.0.0.5:7", True),
        ("HTTPS://localhost/", "localhost:443", True),
        ("http://sandboxes.example:7", "sandboxes.example:7", False),
    ],
)
def test_tls_is_the_default_beyond_this_host(address, target, tls):
    endpoint = Endpoint.resolve(address, "", "")
    assert (endpoint.target, endpoint.tls) == (target, tls)


@pytest.mark.parametrize("address", ["ftp://host", "host:port", ":7", "host:99999", "https://host/path"])
def test_a_malformed_address_is_refused_with_the_right_forms(address):
    with pytest.raises(ValueError, match="HOST:PORT"):
        Endpoint.resolve(address, "", "")


def test_the_environment_supplies_what_is_not_given(monkeypatch, tmp_path, certificate):
    (tmp_path / "ca.pem").write_text(certificate)
    monkeypatch.setenv("SANDKEEPER_ADDRESS", "localhost:7")
    monkeypatch.setenv("SANDKEEPER_API_KEY", "hunter2\r\n")
    monkeypatch.setenv("SANDKEEPER_CA_FILE", str(tmp_path / "ca.pem"))
    endpoint = Endpoint.resolve(None, None, None)
    assert (endpoint.target, endpoint.api_key, endpoint.tls) == ("localhost:7", "hunter2", True)
    assert "hunter2" not in repr(endpoint)


def test_a_ca_file_without_a_certificate_is_named(tmp_path):
    (tmp_path / "key.pem").write_text("not a certificate")
    with pytest.raises(ValueError, match=r"key\.pem"):
        Endpoint.resolve("localhost:7", "", tmp_path / "key.pem")


def test_a_ca_file_is_read_as_people_save_and_join_them(tmp_path, certificate):
    (tmp_path / "ca.pem").write_bytes(
        f"\ufeff{certificate}# Zürich\n\ufeff{certificate}".encode().replace(b"\n", b" \r\n")
    )
    assert (
        Endpoint.resolve("localhost:7", "", tmp_path / "ca.pem").root_certificates == 2 * certificate.encode()
    )


@pytest.mark.parametrize("damage", ["\n", "\né"])
def test_a_damaged_ca_file_is_named(tmp_path, certificate, damage):
    (tmp_path / "ca.pem").write_text(certificate.replace("\nM", damage))
    with pytest.raises(ValueError, match=r"ca\.pem"):
        Endpoint.resolve("localhost:7", "", tmp_path / "ca.pem")
