"""Flower's SuperLink behind a secret, and the process in which it runs a ServerApp."""

import sys
from collections.abc import Sequence
from queue import Queue

from fastapi import HTTPException, Request
from flwr.proto.fleet_pb2 import PushMessagesRequest
from flwr.superlink import main
from flwr.superlink.cli import flower_superlink
from flwr.superlink.routers.fleet import node_auth
from flwr.superlink.runtime import run_serverapp

from fedmeta.federation.flower_internals.control import NODE_ROUTES
from fedmeta.federation.flower_internals.gate import guard, show_secret_to_runtime


def run_superlink(arguments: Sequence[str], secret: str) -> None:
    """Be `flower-superlink ARGUMENTS`. A node signs its requests, and all else needs the secret."""
    guard(main, secret, NODE_ROUTES)
    authenticate = node_auth.authenticate_node

    def authenticate_sender(request: Request) -> None:
        """Flower checks whose key signed a request, but not whose replies the request holds."""
        authenticate(request)
        sent = request.state.protobuf_request
        replies = sent.messages_list if isinstance(sent, PushMessagesRequest) else []
        if any(reply.metadata.src_node_id != sent.node.node_id for reply in replies):
            raise HTTPException(401, "A node may reply only in its own name.")

    node_auth.authenticate_node = authenticate_sender
    sys.argv = ["flower-superlink", *arguments]
    flower_superlink()


def run_server_app(address: str, ca: bytes, secret: str, token: str) -> None:
    """Be `flwr-serverapp`, for the task that `token` stands for."""
    show_secret_to_runtime(secret)
    run_serverapp(
        address, Queue(), token, insecure=False, certificates=ca, runtime_dependency_install=False
    )
