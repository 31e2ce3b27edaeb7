import json
import uuid

from tests.cluster import running_cluster
from tests.faults.history import END_INSTANCE, RESTART_API_SERVER
from tests.faults.injector import NoTarget
from tests.faults.processes import Held
from tests.faults.providers.base import Provider
from tests.harness import kubernetes_backend
from tests.harness.registry import running_registry
from tests.harness.s3 import BUCKET, running_s3
from tests.harness.server import Backend

_OURS = "sandkeeper.dev/deployment"


class Kubernetes(Provider):
    """One node, with links through the API server, and saved files in a bucket."""

    name = "kubernetes"
    clients = 2
    effect_of_kill = END_INSTANCE
    pause_between_faults = 30

    def __init__(self, stack, directory, images):
        self._cluster = cluster = stack.enter_context(running_cluster(nodes=1))
        self._s3 = stack.enter_context(running_s3())
        self._namespace = kubernetes_backend.Namespace(cluster, kubernetes_backend.NAMESPACE)
        registry = running_registry(directory, images.storage, tls=False, auth=None, beside=cluster.beside)
        self.registry = stack.enter_context(registry).address
        self.image = f"{self.registry}/{images.BASE}"
        settings = kubernetes_backend.settings_for(cluster, self.image)
        self.backend = Backend(settings | {"kubernetes_saved_files_url": f"s3://{BUCKET}"}, self._s3.env)

    @property
    def strikes(self):
        return [*super().strikes, self._delete_pod, self._restart_api_server]

    def leftovers(self, data_dir):
        objects = self._namespace.items("pods,persistentvolumeclaims,secrets", _OURS)
        found = [f"{each['kind']} {each['metadata']['name']}" for each in objects]
        return found + [f"saved file {path}" for path in self._s3.objects()]

    def prepare_volume(self):
        self._cluster.apply(kubernetes_backend.persistent_volume(self._cluster, uuid.uuid4().hex))

    def description(self, sandbox):
        return json.dumps(self._pod(sandbox))

    def find_guest(self, sandbox):
        statuses = (self._pod(sandbox) or {}).get("status", {}).get("containerStatuses", [{}])
        container_id = statuses[0].get("containerID", "").rpartition("/")[2]
        return container_id and Held.guest_in(container_id)

    def _pod(self, sandbox):
        """None if it is gone, or the API server is down."""
        only = f"--selector=sandkeeper.dev/instance={sandbox.instance_id}"
        listing = self._namespace.kubectl("get", "pods", only, "--output=json", check=False)
        return next(iter(json.loads(listing)["items"]), None) if listing else None

    def _delete_pod(self, injector):
        """It should save its files, as in a drain, but no server may be there to take them."""
        for sandbox in injector.recent_sandboxes():
            if pod := self._pod(sandbox):
                with injector.recording(END_INSTANCE, sandbox.instance_id):
                    name = pod["metadata"]["name"]
                    self._namespace.kubectl("delete", "pod", name, "--wait=false", "--ignore-not-found")
                return
        raise NoTarget

    def _restart_api_server(self, injector):
        with injector.recording(RESTART_API_SERVER), self._cluster.without("apiserver"):
            injector.stall()
