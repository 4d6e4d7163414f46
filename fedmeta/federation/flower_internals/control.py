"""A SuperLink's control API, and app bundles."""

import hashlib
import ssl
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from flwr.cli.build import build_fab_from_disk
from flwr.common.constant import Status
from flwr.common.serde import user_config_to_proto
from flwr.proto.control_pb2 import (
    ListNodesRequest,
    ListRunsRequest,
    RegisterNodeRequest,
    StartRunRequest,
    StopRunRequest,
    UnregisterNodeRequest,
)
from flwr.proto.fab_pb2 import Fab
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.runtime import RuntimeHttpClient

from fedmeta.federation.flower_internals.gate import ShowSecret

__all__ = ["NODE_ROUTES", "Control", "build_fab_from_disk"]

# The Fleet API, less the two routes by which a node would enrol or remove itself.
NODE_ROUTES = [
    f"/v1/fleet/{name}"
    for name in (
        "activate-node",
        "deactivate-node",
        "send-node-heartbeat",
        "pull-messages",
        "push-messages",
        "get-run",
        "get-fab",
        "push-object",
        "pull-object",
        "confirm-message-received",
    )
]


class Control:
    """Every method raises `httpx.HTTPError` if the SuperLink is away or refuses."""

    def __init__(self, address: str, trust: ssl.SSLContext, secret: str) -> None:
        url, shown = f"https://{address}", [ShowSecret(secret)]
        self._client = ControlHttpClient(url, interceptors=shown, verify=trust)
        self._runtime = RuntimeHttpClient(url, interceptors=shown, verify=trust)

    def close(self) -> None:
        self._client.close()
        self._runtime.close()

    def enrol_only(self, keys: Mapping[str, EllipticCurvePublicKey]) -> None:
        """Enrol these keys under their names, and shut out any other."""
        wanted = {public_key_to_bytes(key): name for name, key in keys.items()}
        for node in self._client.ListNodes(ListNodesRequest()).nodes_info:
            # Flower never takes a key twice, so one that was shut out needs a restart to return.
            if wanted.pop(node.public_key, None) is None and node.status != "unregistered":
                self._client.UnregisterNode(UnregisterNodeRequest(node_id=node.node_id))
        for key, name in wanted.items():
            self._client.RegisterNode(RegisterNodeRequest(public_key=key, name=name))

    def online(self) -> set[str]:
        nodes = self._client.ListNodes(ListNodesRequest()).nodes_info
        return {node.name for node in nodes if node.status == "online"}

    def start(self, bundle: bytes, run_config: Mapping[str, str]) -> None:
        fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        config = user_config_to_proto(dict(run_config))
        self._client.StartRun(StartRunRequest(fab=fab, override_config=config))

    def claim(self) -> tuple[int, str] | None:
        """Return a run that waits for its ServerApp, with the token for that app."""
        request = AcquireTaskRequest(supported_task_types=[TaskType.SERVER_APP])
        claimed = self._runtime.AcquireTask(request)
        return (claimed.task.run_id, claimed.token) if claimed.token else None

    def running(self) -> list[int]:
        runs = self._client.ListRuns(ListRunsRequest()).run_dict
        return [number for number, run in runs.items() if run.status.status != Status.FINISHED]

    def stop(self, run: int) -> None:
        self._client.StopRun(StopRunRequest(run_id=run))
