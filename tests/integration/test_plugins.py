"""One installed plug-in must not take the server down with it."""

import pytest

PLAIN = """
from sandkeeper_server.providers.contract import ProviderPlugin
from sandkeeper_server.units import SettingsGroup
plugin = ProviderPlugin(settings=SettingsGroup, open=lambda settings, context: None)
"""
SHARING = "from sandkeeper_server.providers.docker import plugin"


@pytest.fixture
def server_with(make_server, tmp_path):
    def make(source):
        (tmp_path / "acme_provider.py").write_text(source)
        (info := tmp_path / "acme-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[sandkeeper.providers]\nacme = acme_provider:plugin\n")
        return make_server(env={"PYTHONPATH": str(tmp_path)})

    return make


@pytest.mark.parametrize("source", ["import acme_sdk", "plugin = 5"])
def test_a_plugin_that_cannot_be_loaded_is_named_and_its_settings_are_passed_over(
    server_with, tmp_path, source
):
    (tmp_path / "settings.toml").write_text('[acme]\nregion = "north"')
    server = server_with(source).start("--config", tmp_path / "settings.toml", "--acme-size", "large")
    assert server.create().output("echo hi") == "hi\n"
    assert "acme_provider:plugin cannot be loaded" in server.log()


def test_help_works_with_a_broken_plugin_but_it_cannot_be_the_default(server_with):
    server = server_with("import acme_sdk")
    assert "--listen" in server.run("--help").stdout
    refusal = server.run("--default-provider", "acme")
    assert (refusal.returncode, "acme_sdk" in refusal.stderr, "Traceback" in refusal.stderr) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize("source", [PLAIN, SHARING], ids=["plain", "shared"])
def test_a_plugin_needs_no_settings_class_of_its_own(server_with, source):
    assert "--docker-host" in server_with(source).run("--help").stdout
