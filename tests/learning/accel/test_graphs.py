"""What a CPU can show of the rules for CUDA graphs."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedmeta.core.randomness import stream
from fedmeta.learning.accel.batched import graphs, stack
from fedmeta.learning.accel.batched.learners import Learners
from fedmeta.learning.state import Learner
from fedmeta.models.conv4 import Conv4, PooledConv4

MODELS = [Conv4(5), PooledConv4(3, 16, channels=3)]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.devices = [], set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.names.append(str(operation))
        tensors = filter(torch.is_tensor, tree_leaves((arguments, options, result)))
        self.devices |= {tensor.device.type for tensor in tensors}
        return result


@pytest.mark.parametrize("model", MODELS)
def test_a_step_never_touches_the_host_and_its_operations_do_not_grow_with_the_lanes(model):
    """The meta device has no values, so reading one there raises."""
    names = []
    for lanes in (2, 20):
        step = stack.Stack(model, "meta", lanes, 10).step
        with Operations() as seen:
            step()
        assert seen.devices == {"meta"}
        names.append(seen.names)
    assert names[0] == names[1]
    assert "aten.bmm.default" in names[0]


@pytest.mark.parametrize("model", MODELS)
def test_replaying_a_warmed_up_recording_equals_stepping(model, monkeypatch):
    """A recording, like a graph, keeps each operation's buffers and numbers, and no Python."""

    def recorded(step, device):
        step()
        return make_fx(step)()

    def train(seed, lanes, rate):
        rng, kept = stream(seed), Learner.starting_from(model.initialize(stream(seed)))
        learners = Learners.of([kept] * lanes, [rate] * lanes, "cpu")
        images = torch.from_numpy(rng.random((lanes, 6, *model.image_shape), np.float32))
        labels, batches = rng.integers(3, size=(lanes, 6)), rng.integers(6, size=(lanes, 3, 2))
        stack.inner_loops(model, learners, images, labels, batches, lambda: None)
        return learners

    tasks = [(0, 2, 0.001), (1, 2, 0.01)]
    stepped = [train(*task) for task in tasks]
    monkeypatch.setattr(stack, "_kept", {})
    monkeypatch.setattr(stack, "replayable", recorded)
    torch.testing.assert_close([train(*task) for task in tasks], stepped, rtol=0, atol=0)


def test_capture_follows_a_warm_up_on_the_same_side_stream(monkeypatch):
    events = []

    def stream_named(name):
        return SimpleNamespace(name=name, wait_stream=lambda s: events.append((name, s.name)))

    @contextmanager
    def scope(*event):
        events.append(event)
        yield
        events.append("end")

    main, side = stream_named("main"), stream_named("side")
    cuda = SimpleNamespace(
        CUDAGraph=lambda: SimpleNamespace(replay=lambda: events.append("replay")),
        current_stream=lambda: main,
        stream=lambda s: scope("on", s.name),
        graph=lambda _, stream, capture_error_mode: scope(capture_error_mode, stream.name),
    )
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=cuda, device=torch.device))
    monkeypatch.setattr(graphs, "_side_stream", lambda: side)
    graphs.replayable(lambda: events.append("step"), "cuda:0")()
    warm_up = [("side", "main"), ("on", "side"), "step", "step", "step", "end", ("main", "side")]
    assert events == [*warm_up, ("thread_local", "side"), "step", "end", "replay"]


@pytest.mark.parametrize("model", [Conv4(5), PooledConv4(5)])
def test_a_stack_needs_no_more_memory_than_is_set_aside_for_it(model):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        built = stack.Stack(model, "cpu", 2, 10)
        built.step()
    events = [e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = np.cumsum([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]).max()
    assert built.bytes / 3 < peak <= built.bytes
