"""The `reference` engine: plain PyTorch, written to be read. Others are tested against it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from fedmeta.core.arrays import Floats, Indices
from fedmeta.learning.engines.base import FeatureGradient
from fedmeta.learning.network import Network, channels_first, network_of, rounded, with_precision
from fedmeta.learning.precision import FLOAT32
from fedmeta.learning.state import ADAM_BETA2, ADAM_EPSILON, Learner
from fedmeta.models.base import Model
from fedmeta.models.conv4 import NORM_EPSILON

Loss = Callable[[Network], Tensor]


def supervised_loss(module: Network, images: Tensor, labels: Tensor, batch: Tensor) -> Tensor:
    return functional.cross_entropy(module(images[batch]), labels[batch])


def eager_loop(
    module: Network, images: Tensor, labels: Tensor, rate: float
) -> Callable[[Indices], None]:
    """The loop that a PyTorch user would write, with none of the engine's copying."""
    adam = torch.optim.Adam(module.parameters(), rate, (0.0, ADAM_BETA2))

    def loop(batches: Indices) -> None:
        for batch in torch.tensor(batches, device=images.device):
            adam.zero_grad()
            torch.autograd.backward(supervised_loss(module, images, labels, batch))
            adam.step()

    return loop


class ReferenceEngine:
    fuses_adam = False

    def __init__(self, model: Model, device: str = "cpu", precision: str = FLOAT32) -> None:
        self.model, self.device, self.precision = model, device, precision
        self.tensor = partial(torch.tensor, device=device)
        # Episodes are the unit of parallel work, and PyTorch's sums vary with its thread count.
        torch.set_num_threads(1)
        if device != "cpu":
            # By default cuDNN rounds to TF32, and picks kernels whose sums vary from run to run.
            cudnn = torch.backends.cudnn
            cudnn.allow_tf32, cudnn.benchmark, cudnn.deterministic = False, False, True

    def module(self, weights: Floats) -> Network:
        """Return a module that holds a copy of `weights`."""
        return with_precision(network_of(self.model, weights, self.device), self.precision)

    def computing(self, weights: Floats, images: Floats) -> AbstractContextManager[None]:
        """Return the context in which a module is applied."""
        return nullcontext()

    def fit(
        self, learner: Learner, images: Floats, labels: Indices, batches: Indices, rate: float
    ) -> None:
        x, y = self.tensor(images), self.tensor(labels)
        losses = [
            partial(supervised_loss, images=x, labels=y, batch=b) for b in self.tensor(batches)
        ]
        with self.computing(learner.weights, images):
            self._descend(learner, losses, rate)

    def fit_embedding(
        self, learner: Learner, images: Floats, gradient: FeatureGradient, rate: float
    ) -> None:
        with self.computing(learner.weights, images):
            self._descend(learner, [partial(self._linearised_loss, images, gradient)], rate)

    def gradient(self, weights: Floats, images: Floats, gradient: FeatureGradient) -> Floats:
        return self.differentiate(weights, images, partial(self._linearised_loss, images, gradient))

    def differentiate(self, weights: Floats, images: Floats, loss: Loss) -> Floats:
        """Return the gradient of any loss, which is about `images`."""
        module = self.module(weights)
        named = module.trainable()
        with self.computing(weights, images):
            parts = torch.autograd.grad(loss(module), list(named.values()), materialize_grads=True)
        return self._flatten(dict(zip(named, parts, strict=True)))

    @torch.no_grad()
    def embed(self, weights: Floats, images: Floats, support: int) -> Floats:
        x = channels_first(self.tensor(images))
        for block in self.module(weights).embedding.children():
            conv, norm, relu, pool = block.children()
            with rounded(self.precision, x):
                x = conv(x).float()
            variance, mean = torch.var_mean(x[:support], dim=(0, 2, 3), correction=0)
            scale, shift = norm.parameters()
            x = pool(relu(functional.batch_norm(x, mean, variance, scale, shift, eps=NORM_EPSILON)))
        return x.flatten(1).numpy(force=True)

    def _linearised_loss(
        self, images: Floats, gradient: FeatureGradient, module: Network
    ) -> Tensor:
        features = module.embed(self.tensor(images))
        return (features * self.tensor(gradient(features.numpy(force=True)))).sum()

    def _descend(self, learner: Learner, losses: Sequence[Loss], rate: float) -> None:
        module, moments = self.module(learner.weights), self._tensors(learner.moment)
        named = module.trainable()
        fused = self.fuses_adam
        adam = torch.optim.Adam(
            named.values(), rate, (0.0, ADAM_BETA2), ADAM_EPSILON, fused=fused or None
        )
        for name, parameter in named.items():
            adam.state[parameter] = {
                "step": torch.tensor(float(learner.steps), device=self.device if fused else "cpu"),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": moments[name],
            }
        for loss in losses:
            adam.zero_grad()
            torch.autograd.backward(loss(module))
            adam.step()
        learner.weights[:] = self._flatten(named)
        learner.moment[:] = self._flatten(moments)
        learner.steps += len(losses)

    def _tensors(self, flat: Floats) -> dict[str, Tensor]:
        views = self.model.tensors(flat)
        return {
            name: torch.from_numpy(view.copy(order="C")).to(self.device)
            for name, view in views.items()
        }

    def _flatten(self, tensors: dict[str, Tensor]) -> Floats:
        return self.model.flatten(
            {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        )
