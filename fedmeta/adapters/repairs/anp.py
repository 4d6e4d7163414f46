"""Adversarial neuron pruning (Wu and Wang, 2021).

A backdoored network collapses easily when its channels are perturbed. A mask is learnt under which
it does not, and the channels that the mask turns down are pruned.
"""

import torch
from torch import Tensor
from torch.func import functional_call

from fedmeta.adapters.repairs.batches import Batches
from fedmeta.learning.network import Network
from fedmeta.models.norms import batch_norms

_NATURAL, _MOMENTUM = 0.2, 0.9  # the former is the unperturbed loss's share

Factors = dict[str, Tensor]  # for each channel, by the name of a scale or a shift


def prunable(network: Network) -> list[str]:
    norms = batch_norms(network.embedding).items()
    return [name for name, each in norms if each.affine and each.weight.requires_grad]


def learn_masks(
    network: Network, batches: Batches, steps: int, rate: float, epsilon: float
) -> Factors:
    """Return a mask from 0 to 1 for each scale."""
    layers, embedding = prunable(network), network.embedding
    fixed = {name: each.detach() for name, each in embedding.named_parameters()}
    scales, shifts = ([f"{each}.{part}" for each in layers] for part in ("weight", "bias"))
    masks = {name: torch.ones_like(fixed[name], requires_grad=True) for name in scales}
    optimiser = torch.optim.SGD(masks.values(), rate, _MOMENTUM)

    def embed(images: Tensor, noise: Factors) -> Tensor:
        changed = {n: fixed[n] * (masks.get(n, 1) + noise.get(n, 0)) for n in [*scales, *shifts]}
        return torch.flatten(functional_call(embedding, fixed | changed, images.clone()), 1)

    for _ in range(steps):
        images, loss = batches()
        noise = {n: batches.uniform(fixed[n].shape, epsilon).requires_grad_() for n in scales}
        noise |= {n: batches.uniform(fixed[n].shape, epsilon).requires_grad_() for n in shifts}
        slopes = torch.autograd.grad(
            loss(embed(images, noise)), list(noise.values()), materialize_grads=True
        )
        worst = {
            name: (each.detach() + epsilon * slope.sign()).clamp(-epsilon, epsilon)
            for (name, each), slope in zip(noise.items(), slopes, strict=True)
        }
        optimiser.zero_grad()
        natural, robust = loss(embed(images, {})), loss(embed(images, worst))
        torch.autograd.backward(_NATURAL * natural + (1 - _NATURAL) * robust)
        optimiser.step()
        for mask in masks.values():
            mask.detach().clamp_(0, 1)
    return masks


@torch.no_grad()
def prune(network: Network, masks: Factors, threshold: float) -> None:
    for name, mask in masks.items():
        network.embedding.get_parameter(name)[mask < threshold] = 0
