import platform
import shutil
from pathlib import Path

import pytest

from sandkeeper_server.clock import Clock
from sandkeeper_server.errors import StartupError
from sandkeeper_server.providers.contract import ProviderContext
from sandkeeper_server.providers.local import diagnosis, plugin
from tests.conftest import scratch_directory
from tests.integration.local.conftest import server_run_by


def open_provider(tmp_path, **settings):
    return plugin.open(
        plugin.settings(local_launcher="bubblewrap", **settings),
        ProviderContext("0" * 16, tmp_path / "data/local", Clock()),
    )


def fake_bubblewrap(tmp_path, script):
    program = tmp_path / "bwrap"
    program.write_text(f"#!/bin/bash\n{script}\n")
    program.chmod(0o755)
    return str(program)


def test_a_disabled_provider_is_not_offered(tmp_path):
    assert open_provider(tmp_path, local_enabled=False) is None


def test_macos_is_told_the_alternatives(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(StartupError, match=r"macOS does not have.*virtual machine.*docker or modal"):
        open_provider(tmp_path)


def test_a_missing_bubblewrap_is_named_with_the_command_that_installs_it(tmp_path):
    with pytest.raises(StartupError, match="apt-get install bubblewrap"):
        open_provider(tmp_path, local_bubblewrap=str(tmp_path / "absent"))


def test_an_old_bubblewrap_is_named_with_its_version(tmp_path):
    with pytest.raises(StartupError, match=r"0\.8 or later.*0\.6\.1.*Ubuntu 22\.04.*local_bubblewrap"):
        open_provider(tmp_path, local_bubblewrap=fake_bubblewrap(tmp_path, "echo bubblewrap 0.6.1"))


def test_a_failing_trial_is_quoted_and_leaves_nothing(tmp_path):
    script = '[ "$1" = --version ] && echo bubblewrap 0.9.0 || { echo no namespaces today; exit 1; }'

    with pytest.raises(StartupError, match="no namespaces today"):
        open_provider(tmp_path, local_bubblewrap=fake_bubblewrap(tmp_path, script))

    assert not list((tmp_path / "data/local/trash").iterdir())


@pytest.mark.slow
def test_an_ordinary_users_failing_trial_leaves_nothing():
    script = '[ "$1" = --version ] && echo bubblewrap 0.9.0 || { echo no namespaces today; exit 1; }'

    with scratch_directory() as directory:
        broken = fake_bubblewrap(directory, script)
        with server_run_by("ordinary-bubblewrap", directory, local_bubblewrap=broken) as server:
            ended = server.run("--default-provider=local")

        assert "no namespaces today" in ended.stderr
        assert not list((server.data_dir / "local/trash").iterdir())


async def test_a_bubblewrap_without_overlays_still_gives_a_provider(tmp_path):
    script = f"""[ "$1" != --args ] || {{ mapfile -d '' mounts <&"$2"; set -- "${{mounts[@]}}" "${{@:3}}"; }}
    case "$*" in *--overlay*) exit 1;; esac; exec {shutil.which("bwrap")} "$@"
    """

    provider = open_provider(tmp_path, local_bubblewrap=fake_bubblewrap(tmp_path, script))

    assert provider.capabilities.snapshots
    await provider.close()


@pytest.mark.parametrize("directory", ["/", "/home", "/etc/ssl", "/var", "/run/tools"])
def test_a_tool_directory_that_would_cover_the_sandboxs_own_is_refused(tmp_path, directory):
    with pytest.raises(StartupError, match=f"local_tool_directories: {directory} collides"):
        open_provider(tmp_path, local_tool_directories=["/usr", directory])


def test_a_tool_directory_in_the_data_directory_is_refused(tmp_path):
    with pytest.raises(StartupError, match="is in the data directory"):
        open_provider(tmp_path, local_tool_directories=["/usr", tmp_path / "data/local"])


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        ("sys/user/max_user_namespaces", "0\n", "sysctl -w user.max_user_namespaces="),
        ("sys/kernel/unprivileged_userns_clone", "0\n", "sysctl -w kernel.unprivileged_userns_clone=1"),
        ("sys/kernel/apparmor_restrict_unprivileged_userns", "1\n", "/usr/bin/bwrap flags=(unconfined)"),
        ("self/uid_map", "         0       1000          1\n", "set local_uid"),
        ("self/status", "Uid:\t0\t0\t0\t0\nCapEff:\t00000000a80425fb\n", "without CAP_SYS_ADMIN"),
        ("self/status", "Uid:\t1000\t1000\nSeccomp:\t2\n", "RestrictNamespaces"),
        ("self/status", "Uid:\t1000\t1000\nSeccomp:\t0\n", "a trial sandbox failed"),
    ],
)
def test_the_kernels_settings_pick_the_fix(tmp_path, name, text, fix):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(text)

    assert fix in diagnosis.explain("it failed", Path("/usr/bin/bwrap"), 65531, tmp_path)


def test_apparmor_is_given_a_profile_for_the_server_whichever_launcher_failed(tmp_path):
    (tmp_path / "sys/kernel").mkdir(parents=True)
    (tmp_path / "sys/kernel/apparmor_restrict_unprivileged_userns").write_text("1\n")
    profile = "/bin/sandkeeper-server flags=(unconfined) { userns, }' | sudo tee /etc/apparmor.d/sandkeeper"

    assert profile in diagnosis.explain_launcher("it failed", tmp_path)
    assert profile in diagnosis.explain("it failed", Path("/usr/bin/bwrap"), 65531, tmp_path)
