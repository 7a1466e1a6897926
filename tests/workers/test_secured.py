"""A real Temporal server behind a front door that wants TLS, a client certificate and an API key."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme

from tests.support.processes import lines

pytestmark = pytest.mark.slow
KEY = "temporal-api-key-0123"


class Door(grpc.GenericRpcHandler):
    def __init__(self, channel, managed=False):
        self._channel, self.managed = channel, managed

    def service(self, call):
        def forward(request, context):
            headers = [
                h for h in call.invocation_metadata if not h.key.startswith(("grpc-", "user-"))
            ]
            if ("authorization", f"Bearer {KEY}") not in headers:
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "Request unauthorized.")
            if self.managed and "OperatorService" in call.method:
                context.abort(grpc.StatusCode.PERMISSION_DENIED, "Request unauthorized.")
            patience = min(context.time_remaining(), 120)
            reply = self._channel.unary_unary(call.method).future(request, patience, headers)
            context.add_callback(reply.cancel)
            if reply.code() != grpc.StatusCode.OK:
                context.set_trailing_metadata(reply.trailing_metadata() or ())
                context.abort(reply.code(), reply.details())
            return reply.result()

        return grpc.unary_unary_rpc_method_handler(forward)


@pytest.fixture
def secured(cluster):
    authority = trustme.CA()
    door, visitor = authority.issue_cert("temporal.test"), authority.issue_cert("worker.test")
    files = {
        "TEMPORAL_TLS_SERVER_CA_CERT_PATH": authority.cert_pem,
        "TEMPORAL_TLS_CLIENT_CERT_PATH": visitor.cert_chain_pems[0],
        "TEMPORAL_TLS_CLIENT_KEY_PATH": visitor.private_key_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(path := cluster.folder / f"{name}.pem")
        cluster.env[name] = str(path)
    with grpc.insecure_channel(cluster.env["TEMPORAL_ADDRESS"]) as channel:
        server = grpc.server(ThreadPoolExecutor(100), [Door(channel)])
        chain = [(door.private_key_pem.bytes(), door.cert_chain_pems[0].bytes())]
        tls = grpc.ssl_server_credentials(chain, authority.cert_pem.bytes(), True)
        cluster.env["TEMPORAL_ADDRESS"] = f"127.0.0.1:{server.add_secure_port('127.0.0.1:0', tls)}"
        cluster.env |= {"TEMPORAL_TLS_SERVER_NAME": "temporal.test", "TEMPORAL_API_KEY": KEY}
        server.start()
        yield cluster
        server.stop(0)


def test_workers_and_clients_use_temporals_own_settings(secured, model):
    refused = secured.start("worker", "episodes", TEMPORAL_API_KEY="another-key-4567")
    secured.start("worker", "episodes")
    secured.run("run", "counter", "-o", "out", "--detach")
    assert secured.status()["queues"]
    secured.start("worker", "model", "--model-url", model.url)
    secured.run("run", "counter", "-o", "out")

    assert [row["reward"] for row in lines(secured.folder / "out/rollouts.jsonl")] == [1] * 5
    assert KEY not in (secured.folder / "out/run.json").read_text()
    assert "TEMPORAL_API_KEY" in refused.wait(2).output and "another-key" not in refused.output
