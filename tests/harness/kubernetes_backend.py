"""A namespace in the test cluster, which enforces the `baseline` Pod Security level, and the test images."""

import json
import re
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml

from tests.cluster import BUSYBOX, Cluster
from tests.harness import docker_images
from tests.harness.server import Backend

DEBIAN = "test.invalid/debian:1"
NAMESPACE = "sandboxes"
DOCS = Path(__file__).parents[2] / "docs/kubernetes.md"


class KubernetesBackend(Backend):
    cluster: Cluster


def make_namespace(cluster, name):
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    cluster.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
    )
    cluster.kubectl("wait", "--for=create", "serviceaccount/default", "--namespace", name)
    return name


class Namespace:
    """A new one, as its administrator sees it."""

    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, make_namespace(cluster, name)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", self.name, *arguments, **options)

    def items(self, kinds, selector=""):
        return self.cluster.get(kinds, "--namespace", self.name, f"--selector={selector}")["items"]

    def pod_of(self, instance_id):
        [pod] = self.items("pods", f"sandkeeper.dev/instance={instance_id}")
        return pod

    def kubeconfig_with_documented_role(self):
        [role] = re.findall(r"```yaml\n(apiVersion: rbac.*?)```", DOCS.read_text(), re.DOTALL)
        name = yaml.safe_load(role)["metadata"]["name"]
        self.kubectl("apply", "--filename=-", input=role)
        self.kubectl("create", "serviceaccount", name)
        self.kubectl("create", "rolebinding", name, f"--role={name}", f"--serviceaccount={self.name}:{name}")
        path = self.cluster.kubeconfig_for(self.name, {"token": self.kubectl("create", "token", name)})
        config = json.loads(path.read_text())
        config["contexts"][0]["context"]["namespace"] = self.name
        path.write_text(json.dumps(config))
        return path


def persistent_volume(cluster, name):
    """The cluster has no provisioner. Each of these serves one claim, on either node."""
    spec = {
        "capacity": {"storage": "10Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": f"{cluster.directory}/volumes/{name}", "type": "DirectoryOrCreate"},
    }
    metadata = {"name": f"for-sandboxes-{name}"}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}


def settings_for(cluster, image):
    return {
        "kubernetes_enabled": True,
        "kubernetes_kubeconfig": str(cluster.kubeconfig),
        "kubernetes_namespace": NAMESPACE,
        "kubernetes_default_image": image,
        "kubernetes_init_image": BUSYBOX,
    }


@contextmanager
def backend(directory, cluster):
    cluster.apply(*(persistent_volume(cluster, number) for number in range(8)))
    cluster.import_image(DEBIAN, partial(docker_images.write_debian, more=["python3"]))
    make_namespace(cluster, NAMESPACE)
    found = KubernetesBackend(settings=settings_for(cluster, DEBIAN), spec={"provider": "kubernetes"})
    found.cluster = cluster
    yield found
