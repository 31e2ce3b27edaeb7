"""The variables that configure the server's Python must not reach the guest's."""

import pytest


@pytest.mark.parametrize("provider", ["local", "docker"])
def test_sandboxes_start_whatever_the_servers_bytecode_settings(provider, backend_of, start_server, tmp_path):
    env = {"PYTHONPYCACHEPREFIX": str(tmp_path), "PYTHONOPTIMIZE": "1"}
    box = start_server(backend_of(provider), env=env, popen={"cwd": "/"}).create()

    cached = box.output("ls /.sandkeeper/guest/sandkeeper_guest/__pycache__").split()

    assert cached
    assert not any(".opt-" in name for name in cached)
