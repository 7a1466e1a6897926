"""A real S3 server on loopback: SeaweedFS, from conda-forge."""

import asyncio
import json
import os
import random
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from perdure.workers.programs import find_program
from tests.support.processes import Process, until

BUCKET = "journal"
_PORTS = [
    f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")
]


class S3Server:
    """`env` has the variables that point Perdure at it. It may be stopped and started again."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
        self.port = self._ports["s3.port"]
        self.env = {
            "PERDURE_STORE": f"s3://{BUCKET}/runs",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_ACCESS_KEY_ID": "perdure",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(),
            "AWS_REGION": "us-east-1",
        }
        self.process = None

    def start(self):
        with ThreadPoolExecutor(1) as thread:
            weed = thread.submit(asyncio.run, find_program("weed", "seaweedfs")).result()
        keys = {"accessKey": "perdure", "secretKey": self.env["AWS_SECRET_ACCESS_KEY"]}
        identity = {"name": "perdure", "credentials": [keys], "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.config=s3.json -s3.port.iceberg=0"
        flags += " -master.peers=none -master.telemetry=false -master.volumeSizeLimitMB=1024"
        ports = [f"-{name}={port}" for name, port in self._ports.items()]
        # A young master holds up writes for 15 s if it has to make more than one volume.
        env = {"PATH": os.environ["PATH"], "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        self.process = Process([weed, "server", *flags.split(), *ports], self._folder, env)
        until(self._takes_writes)
        return self

    def stop(self):
        self.process.kill(family=True)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def _takes_writes(self):
        """An administrator's first write makes the bucket."""
        assert self.process.status is None, self.process.output
        bucket = S3Store(
            BUCKET,
            endpoint=self.env["AWS_ENDPOINT_URL"],
            access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        with suppress(BaseError, OSError):
            return bucket.put("ready", bytes(4096))
        return None


def _free_ports(number):
    """From below the range of outgoing connections, which could take one meanwhile."""
    with ExitStack() as held:
        for port in random.sample(range(10000, 12000), 200):
            with suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
                yield port
                if not (number := number - 1):
                    return
