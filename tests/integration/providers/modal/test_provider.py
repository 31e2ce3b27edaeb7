"""What is particular to Modal. The contract suite covers what every provider does."""

import asyncio
import os
import subprocess
import sys
import time
import uuid

import pytest
from modal_proto import api_pb2

from sandkeeper_server.deadline import Deadline
from sandkeeper_server.errors import DeadlineExceeded, Reason
from sandkeeper_server.link.guest import Guest, GuestConfig
from sandkeeper_server.providers.contract import Instance, ProviderError, SnapshotInUse, StartRequest
from sandkeeper_server.providers.modal import relay, workers
from sandkeeper_server.spec import SandboxSpec
from tests.harness.modal_stand_in.images import APPLICATION_IMAGE, MISSING_IMAGE
from tests.harness.server import clean_environment
from tests.harness.waiting import PATIENCE, eventually


def patient():
    return Deadline.after(PATIENCE)


def new_request(snapshot=None, **spec):
    return StartRequest(Instance(uuid.uuid4().hex, uuid.uuid4().hex), SandboxSpec(**spec), snapshot=snapshot)


async def start(provider, snapshot=None, **spec):
    return (await provider.start(new_request(snapshot, **spec), patient())).instance


async def connect(provider, instance):
    return await Guest.connect(await provider.connect(instance, patient()), instance.instance_id, patient())


async def run(provider, instance, script, **spec):
    """The lines that a script prints as the sandbox's main command."""
    guest = await connect(provider, instance)
    config = GuestConfig(
        sandbox_uid=instance.sandbox_uid,
        instance_id=instance.instance_id,
        generation=1,
        spec=SandboxSpec(main_command=("bash", "-c", script), **spec),
        users=True,
    )
    await guest.configure(config, patient())

    async def exited():
        return (await guest.status(patient())).main_exit

    await eventually(exited)
    entries = await guest.read_log(patient(), tail=100)
    await guest.close()
    return [entry.line for entry in entries if entry.source == "main"]


async def failure(call):
    with pytest.raises(ProviderError) as caught:
        await call
    return caught.value


@pytest.mark.parametrize(
    ("env", "config", "available"),
    [
        ({}, "", False),
        ({}, "[default]\nloglevel = 'info'", False),
        ({"MODAL_TOKEN_ID": "ak-invented"}, "", True),
        ({}, "\ufeff[work]\r\ntoken_id = 'ak-invented'\r\n", True),
    ],
)
def test_credentials_make_the_provider_available_without_importing_the_sdk(tmp_path, env, config, available):
    (tmp_path / "modal.toml").write_text(config)
    program = (
        "import sys; from sandkeeper_server.providers.modal import plugin\n"
        "print(plugin.open(plugin.settings(), None) is not None, 'modal' in sys.modules)"
    )
    env = clean_environment(**env, MODAL_CONFIG_PATH=str(tmp_path / "modal.toml"))
    assert (
        subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == f"{available} False\n"
    )


async def test_an_images_env_and_workdir_hold_and_its_entrypoint_does_not(provider):
    instance = await start(provider, image=APPLICATION_IMAGE)
    assert await run(provider, instance, "echo $FROM_IMAGE; pwd; stat -c %a /run/lock") == [
        "yes",
        "/app",
        "1777",
    ]


async def test_a_root_command_cannot_end_or_cut_off_the_guest(provider):
    instance = await start(provider)
    script = """
        exec 2>/dev/null
        kill -9 1; kill -STOP 1; kill -9 -1
        umount /dev/sandkeeper || echo mounts stay
        ls /dev/sandkeeper | wc -l
        touch /.sandkeeper/inside.py || echo read-only
        cat /proc/1/environ || echo untraceable
    """
    assert await run(provider, instance, script) == [
        "mounts stay",
        "0",
        "read-only",
        "untraceable",
    ]
    await (await connect(provider, instance)).close()


@pytest.mark.skipif(os.geteuid() != 0, reason="an ordinary user's stand-in has only one id")
async def test_without_cap_sys_admin_the_guest_runs_in_a_user_namespace_that_keeps_every_id(provider):
    script = "id -u; stat -c %u /etc/passwd; readlink /proc/self/ns/user; kill -0 1; echo $?"
    user, owner, namespace, signalled = await run(provider, await start(provider), script, user="nobody")
    assert (user, owner) == ("65534", "0")
    # Only the filter would let another user's signal to the guest seem to succeed.
    assert signalled == "0"
    assert namespace != os.readlink("/proc/self/ns/user")


async def test_resources_are_both_requested_and_limited(modal, open_provider):
    provider = open_provider(modal_lifetime="2h", modal_region="eu")
    info = await provider.start(new_request(resources={"cpus": 1.5, "memory_bytes": 2**30 + 1}), patient())

    definition = modal.running()[0].definition
    resources = definition.resources
    assert (resources.milli_cpu, resources.milli_cpu_max) == (1500, 1500)
    assert (resources.memory_mb, resources.memory_mb_max) == (1025, 1025)
    assert (definition.timeout_secs, list(definition.scheduler_placement.regions)) == (7200, ["eu"])
    assert 7200 - PATIENCE < info.lifetime_end - time.time() <= 7200


async def test_a_gpu_sandbox_runs_and_stops_on_modals_older_backend(modal, provider):
    instance = await start(provider, resources={"gpu": "H100:2"})
    gpus = modal.running()[0].definition.resources.gpu_config

    assert (gpus.gpu_type, gpus.count, modal.calls["SandboxCreateV2"]) == ("H100", 2, 0)
    assert await run(provider, instance, "pwd") == ["/workspace"]
    await provider.stop(instance, patient())
    assert modal.running() == []


async def test_each_network_mode_becomes_modals_own_policy(modal, provider):
    for network in ({}, {"mode": "public"}, {"mode": "allowlist", "allowed_hosts": ["*.pypi.invalid"]}):
        await start(provider, network=network)

    none, public, allowlist = (sandbox.definition for sandbox in modal.created())
    assert none.network_access.network_access_type == api_pb2.NetworkAccess.BLOCKED
    assert public.network_access.network_access_type == api_pb2.NetworkAccess.OPEN
    allowed, rest = allowlist.outbound_policy.routes
    assert list(allowed.tls.domains) == ["*.pypi.invalid"]
    assert "block" in str(rest)


@pytest.mark.parametrize(
    ("spec", "field"),
    [
        ({"image": "debian\nRUN true"}, "spec.image"),
        ({"image": "debian AS other"}, "spec.image"),
        ({"network": {"mode": "allowlist", "allowed_hosts": ["192.0.2.1"]}}, "spec.network.allowed_hosts"),
        ({"network": {"mode": "allowlist", "allowed_hosts": ["a.invalid:22"]}}, "spec.network.allowed_hosts"),
        ({"resources": {"max_processes": 10}}, "spec.resources.max_processes"),
    ],
)
async def test_what_modal_cannot_do_is_refused(provider, spec, field):
    with pytest.raises(ProviderError) as caught:
        provider.check(SandboxSpec(**spec))
    assert caught.value.metadata["field"] == field


async def test_a_login_goes_only_to_its_own_registry(modal, open_provider):
    provider = open_provider(modal_registry_secrets=["Private.invalid=login"])
    logins = []
    for image in ("private.invalid/app", "other.invalid/private.invalid/app", "private.invalid"):
        modal.images.definitions.clear()
        await provider.prepare(SandboxSpec(image=image), patient(), lambda _: None)
        logins.append(modal.images.definitions[0].image_registry_config.secret_id)
    assert logins == ["st-login", "", ""]


async def test_a_missing_image_is_a_permanent_error_with_modals_words(provider):
    error = await failure(start(provider, image=MISSING_IMAGE))
    assert (error.reason, error.transient) == (Reason.IMAGE_NOT_FOUND, False)
    assert "manifest for" in error.message


@pytest.mark.parametrize(
    ("status", "reason"),
    [
        ("UNAVAILABLE", Reason.PROVIDER_UNAVAILABLE),
        ("INTERNAL", Reason.PROVIDER_UNAVAILABLE),
        ("RESOURCE_EXHAUSTED", Reason.CAPACITY),
        ("INVALID_ARGUMENT", Reason.PROVIDER_FAILED),
        ("UNAUTHENTICATED", Reason.PROVIDER_FAILED),
    ],
)
async def test_errors_are_classified_by_status(modal, provider, status, reason):
    modal.fail("SandboxCreateV2", status, times=10)
    assert (await failure(start(provider))).reason == reason


async def test_brief_throttling_is_waited_out_and_long_throttling_says_how_long(modal, provider):
    modal.fail("SandboxCreateV2", "RESOURCE_EXHAUSTED", retry_after=0.1)
    await start(provider)

    modal.fail("SandboxCreateV2", "RESOURCE_EXHAUSTED", retry_after=20)
    error = await failure(start(provider))
    assert (error.reason, error.transient, error.retry_after) == (Reason.CAPACITY, True, 20)


async def test_a_failed_sign_in_is_tried_again_by_the_next_call(modal, provider):
    modal.fail("AppGetOrCreate", "UNAUTHENTICATED")
    assert "credentials" in (await failure(provider.list(patient()))).message
    assert await provider.list(patient()) == []


async def test_a_create_whose_answer_is_lost_makes_one_sandbox(modal, provider):
    modal.fail("SandboxCreateV2", "UNAVAILABLE", after_effect=True)
    instance = await start(provider)

    assert len(modal.created()) == 1
    assert await run(provider, instance, "echo found") == ["found"]


async def test_a_stop_is_not_confirmed_while_the_create_may_still_succeed(modal, provider):
    request = new_request()
    with modal.hold("SandboxCreateV2") as hold:
        starting = asyncio.create_task(provider.start(request, patient()))
        await eventually(hold.reached.is_set)
        starting.cancel()
        with pytest.raises(DeadlineExceeded):
            await provider.stop(request.instance, Deadline.after(0.3))
    await provider.stop(request.instance, patient())

    assert (len(modal.created()), modal.running()) == (1, [])


async def test_another_server_adopts_every_page_of_sandboxes_and_reads_their_tags_once(modal, open_provider):
    first, second = open_provider(), open_provider()
    started = {await first.start(new_request(), patient()) for _ in range(4)}

    assert set(await second.list(patient())) == set(await second.list(patient())) == started
    assert modal.calls["SandboxTagsGetV2"] == 4


async def test_an_instance_ends_with_its_lifetime(open_provider):
    provider = open_provider(modal_lifetime=1)
    instance = await start(provider)

    async def exit_code():
        return (await provider.get_info(instance, patient())).exit_code

    assert await eventually(exit_code) == 124


async def test_a_snapshot_leaves_out_run_and_stays_at_modal_while_a_fork_runs_from_it(modal, provider):
    source = await start(provider)
    await run(provider, source, "echo kept > /workspace/file; touch /run/gone")
    image = (await provider.snapshot(source, uuid.uuid4().hex, patient())).reference
    fork = await start(provider, image)

    with pytest.raises(SnapshotInUse):
        await provider.delete_snapshot("", image, patient())
    assert image in modal.images.by_id
    assert await run(provider, fork, "cat file; test -e /run/gone || echo gone") == ["kept", "gone"]

    await provider.stop(fork, patient())
    await provider.delete_snapshot("", image, patient())
    assert (await failure(start(provider, image))).reason == Reason.FILES_LOST


@pytest.mark.parametrize(("rpc", "resources"), [("SandboxCreateV2", {}), ("SandboxGetTaskId", {"gpu": "L4"})])
async def test_a_sandbox_that_modal_queues_is_a_lack_of_capacity_and_keeps_its_place(
    modal, provider, monkeypatch, rpc, resources
):
    request = new_request(resources=resources)
    with modal.hold(rpc), monkeypatch.context() as patch:
        patch.setattr("sandkeeper_server.providers.modal.instances._QUEUED_SECONDS", 0.05)
        assert (await failure(provider.start(request, patient()))).reason == Reason.CAPACITY
    assert (await provider.start(request, patient())).running
    assert len(modal.created()) == 1


async def test_boot_output_says_why_a_guest_did_not_start(provider, monkeypatch):
    monkeypatch.setattr("sandkeeper_server.providers.modal.images._RUN_PYTHON", ["sh", "-c", "echo why >&2"])
    monkeypatch.setattr(workers, "_BOOT_OUTPUT_SECONDS", PATIENCE)  # The container may be slow to start.
    instance = await start(provider)
    assert await provider.boot_output(instance, patient()) == b"why\n"
    assert await provider.boot_output(instance, patient()) == b"why\n"


async def test_bytes_arrive_once_and_in_order_through_stalls_retries_and_cancelled_reads(
    modal, provider, monkeypatch
):
    monkeypatch.setattr(workers, "RELAY_ARGV", ["cat"])
    monkeypatch.setattr(relay, "_KEEP_ALIVE_SECONDS", None)
    stream = await provider.connect(await start(provider), patient())
    pieces = [b"AAA", b"BBB", os.urandom(5 << 20), b"CCC"]

    async def write_rest():
        for piece in pieces[2:]:
            await stream.write(piece)

    modal.fail("TaskExecStdinWrite", "UNAVAILABLE", times=2, after_effect=True)
    with modal.hold("TaskExecStdinWrite") as hold:
        reading = asyncio.create_task(stream.read())
        await stream.write(pieces[0])
        await eventually(hold.reached.is_set)
        await stream.write(pieces[1])
        reading.cancel()
    writing = asyncio.create_task(write_rest())
    received = bytearray()
    while len(received) < sum(map(len, pieces)):
        received += await stream.read()
    await writing
    assert received == b"".join(pieces)


async def test_an_idle_relay_is_kept_alive_and_exits_when_closed(modal, provider, monkeypatch):
    monkeypatch.setattr(relay, "_KEEP_ALIVE_SECONDS", 0.01)
    guest = await connect(provider, await start(provider))
    [execution] = modal.running()[0].execs.values()

    await eventually(lambda: modal.calls["TaskExecStdinWrite"] > 5)
    assert not guest.link.closed
    await guest.close()
    await eventually(lambda: execution.process.returncode is not None)


@pytest.mark.parametrize("rpc", ["AppGetOrCreate", "AuthTokenGet"])
async def test_a_caller_that_leaves_does_not_fail_another_that_shares_the_sign_in_or_token(
    modal, provider, rpc
):
    with modal.hold(rpc) as hold:
        first, second = (asyncio.create_task(provider.list(patient())) for _ in range(2))
        await eventually(hold.reached.is_set)
        first.cancel()
        with pytest.raises(DeadlineExceeded, match="auth_token"):
            await provider.list(Deadline.after(0.1))
    assert await second == []
    assert modal.calls[rpc] == 1


async def test_the_builder_and_the_runtime_are_not_left_to_the_workspace(modal, provider):
    await start(provider)

    commands = [line for image in modal.images.definitions for line in image.dockerfile_commands]
    assert commands
    assert not [line for line in commands if line.startswith("RUN")]
    assert modal.running()[0].definition.runtime == "gvisor"


async def test_the_guests_of_earlier_versions_are_removed(provider, tmp_path):
    (old := tmp_path / "guest-0123456789abcdef").mkdir()

    await start(provider)

    [kept] = tmp_path.glob("guest-*")
    assert kept != old
