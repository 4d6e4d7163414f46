"""SecAgg+'s masks. Flower's own come from a Mersenne Twister, seeded with 32 bits of the secret.

Here a mask is ChaCha20's key stream, under a key made from the whole secret and from all that the
server asked of the client. Two clients' masks therefore cancel only if both were asked the same. A
server that sends them different models, to single one out (Pasquini et al., 2022), gets noise.
"""

import hashlib
import hmac
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from flwr.app import RecordDict
from numpy.typing import NDArray

_REQUEST: ContextVar[bytes] = ContextVar("request")  # its hash. Simulated clients are threads.


@contextmanager
def bound_to(request: RecordDict, *terms: float) -> Iterator[None]:
    """Bind this thread's masks to all that a request holds, and to the protocol's `terms`."""
    arrays = {
        key: {name: [a.stype, hashlib.sha256(a.data).hexdigest()] for name, a in record.items()}
        for key, record in request.array_records.items()
    }
    asked = [arrays, dict(request.config_records["config"]), [float(term) for term in terms]]
    token = _REQUEST.set(hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).digest())
    try:
        yield
    finally:
        _REQUEST.reset(token)


def expand(
    secret: bytes, modulus: int, shapes: Sequence[tuple[int, ...]]
) -> list[NDArray[np.int64]]:
    """Return an array of each shape, uniform below `modulus`, which is a power of two."""
    key = hmac.digest(secret, _REQUEST.get(), "sha256")
    stream = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None).encryptor()
    return [
        np.frombuffer(stream.update(bytes(8 * math.prod(shape))), "<i8").reshape(shape) % modulus
        for shape in shapes
    ]


def _replace_flowers(name: str) -> None:
    """A user's own Flower app in this process, which binds nothing, keeps Flower's masks."""
    module = vars(import_module(name))
    flowers = module["pseudo_rand_gen"]
    module["pseudo_rand_gen"] = lambda *given: (expand if _REQUEST.get(None) else flowers)(*given)


_replace_flowers("flwr.client.mod.secure_aggregation.secaggplus_mod")
_replace_flowers("flwr.server.workflow.secure_aggregation.secaggplus_workflow")
