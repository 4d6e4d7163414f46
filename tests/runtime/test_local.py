import threading
from contextlib import closing

from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from fedmeta.runtime.local import LocalGrid


def test_the_grid_leaves_out_a_late_reply_and_delivers_it_when_pulled():
    app, release = ClientApp(), threading.Event()

    @app.query()
    def slow(message, context):
        release.wait()
        return Message(RecordDict(), reply_to=message)

    with closing(LocalGrid(app, 1, concurrency=1)) as grid:
        (node,) = grid.get_node_ids()
        request = Message(RecordDict(), node, "query")
        assert grid.send_and_receive([request], timeout=0) == []
        release.set()
        grid.send_and_receive([Message(RecordDict(), node, "query")])
        (reply,) = grid.pull_messages([request.metadata.message_id])
    assert reply.metadata.reply_to_message_id == request.metadata.message_id
