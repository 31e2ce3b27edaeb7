"""A real S3-compatible server on loopback: SeaweedFS."""

import json
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.cluster import program
from tests.harness.server import free_port
from tests.harness.waiting import wait_for

BUCKET = "saved"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "only-for-tests"}
_PORTS = ("master", "volume", "filer", "s3")


@dataclass
class S3:
    port: int

    @property
    def env(self):
        return CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}"}

    def store(self):
        config = {name.lower(): value for name, value in self.env.items()}
        return S3Store(
            BUCKET, config=config, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )

    def objects(self, prefix=None):
        return [each["path"] for each in self.store().list(prefix).collect()]

    def _takes_writes(self):
        try:
            self.store().put("ready", b"yes")
            self.store().delete("ready")
        except (BaseError, OSError):
            return False
        return True


@contextmanager
def running_s3():
    """It has one bucket, `BUCKET`, which is empty."""
    weed = program("weed")
    with tempfile.TemporaryDirectory(prefix="sk-s3-") as directory, ExitStack() as stack:
        ports = {f"{name}.port{kind}": free_port() for name in _PORTS for kind in ("", ".grpc")}
        key = dict(zip(("accessKey", "secretKey"), CREDENTIALS.values(), strict=True))
        identity = {"name": "tester", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
        Path(directory, "s3.json").write_text(json.dumps({"identities": [identity]}))
        argv = [weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.config=s3.json"]
        argv += ["-master.volumeSizeLimitMB=256", "-volume.max=32", "-volume.minFreeSpace=0"]
        argv += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.peers=none"]
        argv += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        argv += [f"-{name}={port}" for name, port in ports.items()]
        log = stack.enter_context(Path(directory, "log").open("wb"))
        process = subprocess.Popen(
            ["setpriv", "--pdeathsig", "KILL", *argv], cwd=directory, stdout=log, stderr=log
        )
        for name in _PORTS:  # It has no option to put these elsewhere.
            left = Path(f"/tmp/seaweedfs-{name}-grpc-{ports[f'{name}.port.grpc']}.sock")
            stack.callback(left.unlink, missing_ok=True)
        stack.callback(process.wait)
        stack.callback(process.kill)
        s3 = S3(ports["s3.port"])
        wait_for(lambda: process.poll() is not None or s3._takes_writes())
        assert process.poll() is None, Path(directory, "log").read_text()[-2000:]
        yield s3
