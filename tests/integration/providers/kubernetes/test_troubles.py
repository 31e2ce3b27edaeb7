"""A real cluster's troubles. Those that take it minutes are in the unit tests, as recorded statuses."""

import asyncio
import json
import shutil
from contextlib import AsyncExitStack, contextmanager, suppress

import pytest

import sandkeeper
from sandkeeper import errors
from sandkeeper_server.errors import Reason
from sandkeeper_server.providers.contract import ProviderError
from sandkeeper_server.providers.kubernetes import credentials
from sandkeeper_server.providers.kubernetes.names import DEPLOYMENT_LABEL, INSTANCE_LABEL
from tests.cluster import ADDRESS, BUSYBOX
from tests.harness.provider_driver import driving, patience
from tests.harness.waiting import eventually, wait_for

pytestmark = pytest.mark.slow


def stopped(box):
    return wait_for(lambda: (info := box.refresh()).state == "stopped" and info)


@contextmanager
def gpu_on(cluster, node):
    def advertise(count):
        patch = json.dumps(
            {"status": {part: {"nvidia.com/gpu": count} for part in ("capacity", "allocatable")}}
        )
        cluster.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", patch)

    cluster.kubectl("label", "node", node, "nvidia.com/gpu.product=Tesla-T4")
    advertise("1")
    yield
    advertise(None)
    cluster.kubectl("label", "node", node, "nvidia.com/gpu.product-")


def test_a_start_waits_for_its_quota_and_for_room_and_says_why(laptop, namespace, cluster):
    client = laptop.client
    namespace.kubectl("create", "quota", "no-gpus", "--hard=requests.nvidia.com/gpu=0")
    wait_for(lambda: namespace.items("quota")[0].get("status"))
    box = client.create_sandbox(gpu="Tesla-T4", wait=False)
    wait_for(lambda: "exceeded quota: no-gpus" in box.refresh().state_message)

    namespace.kubectl("delete", "quota", "no-gpus")
    wait_for(lambda: "0/2 nodes are available" in box.refresh().state_message)
    with pytest.raises(errors.CapacityError, match="0/2 nodes are available"), sandkeeper.deadline(2.5):
        box.exec("true")

    with gpu_on(cluster, "node2"):
        assert box.exec("echo placed").stdout == "placed\n"
        assert box.refresh().state_message == ""
        assert namespace.pod_of(box.info.instance_id)["spec"]["nodeName"] == "node2"
        box.destroy()


def test_a_sandbox_outlasts_the_api_server_and_wakes_elsewhere_after_a_drain(
    laptop, insider, namespace, cluster
):
    direct = insider.client.create_sandbox(wait=False)  # The two start side by side.
    with laptop.client.sandbox() as box:
        direct.exec("true").check()
        box.exec("name=kept; echo unsaved >note").check()
        first = namespace.pod_of(instance_id := box.info.instance_id)["spec"]["nodeName"]

        with cluster.without("apiserver"):
            with (
                pytest.raises(errors.DeadlineExceededError, match="cannot be reached"),
                sandkeeper.deadline(2.5),
            ):
                laptop.client.create_sandbox()
            assert direct.exec("echo usable").stdout == "usable\n"
        direct.destroy()
        assert box.exec("echo $name").stdout == "kept\n"
        assert box.refresh().instance_id == instance_id

        try:
            cluster.kubectl(
                "drain", first, "--force", "--delete-emptydir-data", f"--pod-selector={INSTANCE_LABEL}"
            )
            assert stopped(box).state_reason == "evicted"
            assert "Eviction API" in box.info.state_message
            assert box.exec("echo $name; cat note").stdout == "kept\nunsaved\n"
            assert namespace.pod_of(box.refresh().instance_id)["spec"]["nodeName"] != first
        finally:
            cluster.kubectl("uncordon", first)


def test_a_pod_that_is_killed_for_memory_says_so_and_that_its_files_are_lost(laptop):
    with laptop.client.sandbox(memory_bytes="64MiB") as box:
        # No process owns a tmpfs's pages, so the kernel kills one after another until it comes to the guest.
        box.spawn(["sh", "-c", "cat /dev/zero >/run/full"], service=True)

        assert stopped(box).state_reason == "out_of_memory"
        with pytest.raises(errors.FilesLostError):
            box.exec("true")


async def test_an_expired_token_is_named_and_a_new_one_needs_no_restart(
    backend_of, cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(credentials, "RENEWAL_PAUSE", 0)
    kubeconfig = str(cluster.kubeconfig_for("renewed", {"token": "expired"}))
    async with driving(
        "kubernetes", backend_of("kubernetes"), tmp_path, kubernetes_kubeconfig=kubeconfig
    ) as it:
        with pytest.raises(ProviderError, match="credentials have expired") as caught:
            await it.listed()
        assert caught.value.reason is Reason.PROVIDER_UNAVAILABLE

        cluster.kubeconfig_for("renewed", None)

        async def lists():
            with suppress(ProviderError):
                return await it.listed() == set()

        await eventually(lists)


async def test_doctor_names_the_permissions_that_are_missing(backend_of, cluster, tmp_path):
    kubeconfig = str(
        cluster.kubeconfig_for("nobody", {"token": cluster.kubectl("create", "token", "default")})
    )
    backend = backend_of("kubernetes")
    async with driving("kubernetes", backend, tmp_path, kubernetes_kubeconfig=kubeconfig) as driver:
        finding = (await driver.provider.diagnose(patience()))[-1]

    assert (finding.name, finding.ok) == ("permissions", False)
    assert "watch pods" in finding.detail


async def test_without_proof_of_isolation_nothing_runs_unless_that_is_allowed(
    backend_of, cluster, laptop, tmp_path
):
    """In the second case the network only looks shut, because its target answers nobody."""
    cases = ({}, {"kubernetes_isolation_target": f"{ADDRESS}:9"}, {"kubernetes_allow_open_network": True})
    backend = backend_of("kubernetes")
    # It only saves packing the guest again.
    shutil.copytree(
        laptop.data_dir / "kubernetes", tmp_path / "data/kubernetes", ignore=shutil.ignore_patterns("saved")
    )
    async with AsyncExitStack() as stack:
        drivers = [
            await stack.enter_async_context(driving("kubernetes", backend, tmp_path, **each))
            for each in cases
        ]
        with cluster.without("enforcer"):
            starts = (driver.start(image=BUSYBOX) for driver in drivers)
            unenforced, unproven, allowed = await asyncio.gather(*starts, return_exceptions=True)

        assert (unenforced.reason, unproven.reason) == (Reason.PROVIDER_FAILED, Reason.PROVIDER_FAILED)
        assert "does not enforce a NetworkPolicy" in unenforced.message
        assert f"{ADDRESS}:9 did not answer" in unproven.message
        assert [await driver.listed() for driver in drivers] == [set(), set(), {allowed.instance}]


def test_nothing_is_left_and_only_a_deployments_own_strays_are_removed(insider, namespace):
    def stray(deployment):
        labels = {DEPLOYMENT_LABEL: deployment, "sandkeeper.dev/sandbox": "a" * 32, INSTANCE_LABEL: "b" * 32}
        spec = {"containers": [{"name": "sandbox", "image": BUSYBOX}], "nodeSelector": {"no": "node"}}
        pod = {"metadata": {"name": f"sandkeeper-{deployment}-{'b' * 32}", "labels": labels}, "spec": spec}
        labels = {DEPLOYMENT_LABEL: deployment, "sandkeeper.dev/volume": "c" * 32}
        spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Mi"}}}
        claim = {"metadata": {"name": f"sandkeeper-{deployment}-{'c' * 32}", "labels": labels}, "spec": spec}
        for kind, manifest in (("Pod", pod), ("PersistentVolumeClaim", claim)):
            namespace.kubectl(
                "create", "-f-", input=json.dumps({"apiVersion": "v1", "kind": kind} | manifest)
            )

    def left():
        return {(each["kind"], each["metadata"]["name"]) for each in namespace.items("pods,pvc,secrets")}

    other = "0" * 16
    stray(other)
    with insider.client.sandbox() as box:
        stray(namespace.pod_of(box.info.instance_id)["metadata"]["labels"][DEPLOYMENT_LABEL])
        box.stop()
        assert saved_by(insider)

    others = {
        ("Pod", f"sandkeeper-{other}-{'b' * 32}"),
        ("PersistentVolumeClaim", f"sandkeeper-{other}-{'c' * 32}"),
    }
    wait_for(lambda: left() == {*others, ("Secret", "login")})
    wait_for(lambda: not saved_by(insider))


def saved_by(server):
    return list(server.data_dir.glob("kubernetes/saved/*/*"))
