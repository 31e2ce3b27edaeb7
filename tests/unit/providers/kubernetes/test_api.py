import asyncio
import base64
import socket

from sandkeeper_server.clock import Clock
from sandkeeper_server.providers.kubernetes import credentials
from sandkeeper_server.providers.kubernetes.api import Api
from sandkeeper_server.providers.kubernetes.settings import KubernetesSettings
from tests.harness.refusals import refused
from tests.unit.providers.kubernetes.test_credentials import config, write


async def test_a_proxys_login_goes_to_the_proxy_and_into_no_error(tmp_path):
    heads = []

    async def refuse(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        cluster = {"proxy-url": f"http://me:hush@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"}
        settings = KubernetesSettings(kubernetes_kubeconfig=write(tmp_path / "c", config(cluster=cluster)))
        api = Api(credentials.Login(settings, await credentials.load(settings), Clock()))
        with refused("PROVIDER_UNAVAILABLE", "502") as caught:
            await api.get("pods", "any")
        await api.close()

    assert base64.b64encode(b"me:hush") in heads[0]
    assert "hush" not in caught.value.message


async def test_a_refused_connection_is_told_in_words(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        cluster = {"server": f"https://127.0.0.1:{port}"}
        settings = KubernetesSettings(kubernetes_kubeconfig=write(tmp_path / "c", config(cluster=cluster)))
        api = Api(credentials.Login(settings, await credentials.load(settings), Clock()))
        with refused(
            "PROVIDER_UNAVAILABLE", f"no connection to 127.0.0.1, port {port}: .Errno 111"
        ) as caught:
            await api.get("pods", "any")
        await api.close()

    assert "SSLContext" not in caught.value.message
