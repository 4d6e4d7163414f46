"""Capturing a step as a CUDA graph. This is the only code that a CPU does not run."""

from collections.abc import Callable
from functools import cache

import torch

_WARM_UP_STEPS = 3


def replayable(step: Callable[[], None], device: str) -> Callable[[], None]:
    """Return a function that does what `step` does. On a GPU it is a single launch.

    `step` must work in place on tensors that outlive the result, and read nothing back to the
    host. Warming up runs it, so those tensors must hold nothing of value yet.
    """
    if torch.device(device).type != "cuda":
        return step
    side, graph = _side_stream(), torch.cuda.CUDAGraph()
    # Libraries make their handles and workspaces on first use, which a capture does not allow.
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_WARM_UP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(side)
    # By default, a CUDA call on any other thread of the program would spoil the capture.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        step()
    return graph.replay


@cache
def _side_stream() -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]
