"""What a Grid of our own needs from Flower."""

from flwr.app import Message
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["APP_RAISED", "SERVER_NODE", "Run", "begin_run", "set_message_id"]

APP_RAISED = 2  # Flower's error code for an exception in a ClientApp
SERVER_NODE = 1


def begin_run() -> Run:
    """Do what Flower's own runtimes do before a `Message` can be built."""
    TaskIdentity.run_id = TaskIdentity.task_id = 1
    TaskIdentity.node_id = SERVER_NODE
    return Run.create_empty(TaskIdentity.run_id)


def retry_pulls_sooner() -> None:
    """A message is announced before its objects have arrived, and Flower would wait a second."""
    pull_objects.__kwdefaults__ = {**(pull_objects.__kwdefaults__ or {}), "initial_backoff": 0.02}


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id
