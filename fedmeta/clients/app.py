"""The Flower ClientApp."""

from collections.abc import Callable

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedmeta import messages
from fedmeta.clients.benign import BenignClient


def create_client_app(client_for: Callable[[int], BenignClient]) -> ClientApp:
    """Serve the client that a node's own `partition-id` names. No message can change its role."""
    app = ClientApp()

    def partition(context: Context) -> int:
        return int(context.node_config[messages.PARTITION_ID])

    @app.query(messages.IDENTIFY)
    def identify(message: Message, context: Context) -> Message:
        answer = MetricRecord({messages.PARTITION_ID: partition(context)})
        return Message(RecordDict({"metrics": answer}), reply_to=message)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        client = client_for(partition(context))
        model = client.engine.model
        update = client.train(*messages.read_train_request(model, message.content))
        return Message(messages.train_reply(model, update, client.data.examples), reply_to=message)

    return app
