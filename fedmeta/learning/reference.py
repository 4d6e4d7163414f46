"""The `reference` engine: plain PyTorch, written to be read. Others are tested against it."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmeta.arrays import Floats, Indices
from fedmeta.learning.conv4 import BLOCKS, FILTERS, NORM_EPSILON, Conv4
from fedmeta.learning.engine import ADAM_BETA2, ADAM_EPSILON, Learner


class Conv4Module(nn.Module):
    """Conv4 as a PyTorch module. A checkpoint's tensors are its state dict."""

    def __init__(self, model: Conv4) -> None:
        super().__init__()
        self.embedding = nn.Sequential(*(_block(FILTERS if i else 1) for i in range(BLOCKS)))
        self.head = nn.Linear(model.features, model.ways)

    def embed(self, images: Tensor) -> Tensor:
        return torch.flatten(self.embedding(images[:, None]), 1)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.embed(images))
        return logits


def _block(channels: int) -> nn.Sequential:
    return nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(channels, FILTERS, 3, stride=2, padding=1, bias=False),
            norm=nn.BatchNorm2d(FILTERS, eps=NORM_EPSILON, track_running_stats=False),
            relu=nn.ReLU(),
        )
    )


Loss = Callable[[Conv4Module, Tensor, Tensor, Tensor], Tensor]


def supervised_loss(module: Conv4Module, images: Tensor, labels: Tensor, batch: Tensor) -> Tensor:
    return functional.cross_entropy(module(images[batch]), labels[batch])


def matching_loss(module: Conv4Module, images: Tensor, labels: Tensor, batch: Tensor) -> Tensor:
    """-log P(y | x), with P(y | x) = sum_i softmax_i(cos(f(x), f(x_i))) [y_i = y]."""
    features = functional.normalize(module.embed(images), dim=1)
    attention = torch.softmax(features[batch] @ features.T, dim=1)
    same_class = labels[batch, None] == labels
    return -torch.log((attention * same_class).sum(dim=1)).mean()


class ReferenceEngine:
    def __init__(self, model: Conv4) -> None:
        self.model = model
        # Episodes are the unit of parallel work, and PyTorch's sums vary with its thread count.
        torch.set_num_threads(1)

    def module(self, weights: Floats) -> Conv4Module:
        """Return a module that holds a copy of `weights`."""
        with torch.device("meta"):  # skips the default initialisation and its global generator
            module = Conv4Module(self.model)
        module.load_state_dict(self._tensors(weights), assign=True)
        return module

    def fit(
        self, learner: Learner, images: Floats, labels: Indices, batches: Indices, rate: float
    ) -> None:
        self._descend(supervised_loss, learner, images, labels, batches, rate)

    def fit_matching(
        self, learner: Learner, images: Floats, labels: Indices, batches: Indices, rate: float
    ) -> None:
        self._descend(matching_loss, learner, images, labels, batches, rate)

    @torch.no_grad()
    def embed(self, weights: Floats, images: Floats, support: int) -> Floats:
        x = torch.tensor(images)[:, None]
        for block in self.module(weights).embedding:
            conv, norm, relu = block.children()
            x = conv(x)
            variance, mean = torch.var_mean(x[:support], dim=(0, 2, 3), correction=0)
            scale, shift = norm.parameters()
            x = relu(functional.batch_norm(x, mean, variance, scale, shift, eps=NORM_EPSILON))
        return x.flatten(1).numpy()

    def _descend(
        self,
        loss: Loss,
        learner: Learner,
        images: Floats,
        labels: Indices,
        batches: Indices,
        rate: float,
    ) -> None:
        module, moments = self.module(learner.weights), self._tensors(learner.moment)
        adam = torch.optim.Adam(module.parameters(), rate, (0.0, ADAM_BETA2), ADAM_EPSILON)
        for name, parameter in module.named_parameters():
            adam.state[parameter] = {
                "step": torch.tensor(float(learner.steps)),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": moments[name],
            }
        x, y = torch.tensor(images), torch.tensor(labels)
        for batch in torch.tensor(batches):
            adam.zero_grad()
            torch.autograd.backward(loss(module, x, y, batch))
            adam.step()
        learner.weights[:] = self._flatten(module.state_dict())
        learner.moment[:] = self._flatten(moments)
        learner.steps += len(batches)

    def _tensors(self, flat: Floats) -> dict[str, Tensor]:
        views = self.model.tensors(flat)
        return {name: torch.from_numpy(view.copy(order="C")) for name, view in views.items()}

    def _flatten(self, tensors: dict[str, Tensor]) -> Floats:
        return self.model.flatten({name: tensor.numpy() for name, tensor in tensors.items()})
