"""Federated Reptile for your own Flower app and your own `nn.Module`. See docs/python.md.

Both halves speak as Flower's own strategies do: `arrays` is a state dict, and a reply's `metrics`
has `num-examples`. So either half also works with another strategy or another client.
"""

from fedmeta.federation.clients.own_app import client_update
from fedmeta.federation.server.strategy import ReptileStrategy

__all__ = ["ReptileStrategy", "client_update"]
