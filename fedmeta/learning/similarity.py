"""Scoring queries by their likeness to a support set. Features have shape (images, width)."""

from collections.abc import Callable, Iterable

from fedmeta.core.lazy import Tensor, functional, torch


def cosines(queries: Tensor, keys: Tensor) -> Tensor:
    """Return (queries, keys), after any leading axes."""
    return functional.normalize(queries, dim=-1) @ functional.normalize(keys, dim=-1).mT


def class_means(support: Tensor, labels: Tensor) -> Tensor:
    members = functional.one_hot(labels).to(support.dtype)
    return (members / members.sum(0)).T @ support


def prototype_logits(queries: Tensor, support: Tensor, labels: Tensor) -> Tensor:
    """Return minus the squared distances to the class means, of shape (queries, classes)."""
    return -(queries[:, None] - class_means(support, labels)).square().sum(2)


def attention_logits(similarities: Tensor, labels: Tensor) -> Tensor:
    """Return the log of each class's share of a softmax over the support set's images."""
    shares = similarities.softmax(1) @ functional.one_hot(labels).to(similarities.dtype)
    return shares.clamp_min(torch.finfo(shares.dtype).tiny).log()


def peer_cosines(features: Tensor) -> Tensor:
    """Return each image's cosine with every other, and minus infinity with itself."""
    itself = torch.eye(len(features), dtype=torch.bool, device=features.device)
    return cosines(features, features).masked_fill(itself, -torch.inf)


def peer_accuracy(batches: Iterable[Tensor], labels: Iterable[Tensor]) -> float:
    """Return the share of images whose nearest neighbour in their batch is of their class."""
    pairs = zip(batches, labels, strict=True)
    hits = [own[peer_cosines(features).argmax(1)] == own for features, own in pairs]
    return torch.cat(hits).float().mean().item()


def procrustes(source: Tensor, target: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the orthogonal map that takes the rows of `source` nearest to those of `target`.

    If the rows are few it is found within their span, and so is small however wide they are.
    """
    if len(source) >= source.shape[1]:
        left, _, right = torch.linalg.svd(source.T @ target)
        rotation = left @ right
        return lambda rows: rows @ rotation
    (inward, sources), (outward, targets) = (torch.linalg.qr(each.T) for each in (source, target))
    within = procrustes(sources.T, targets.T)
    return lambda rows: within(rows @ inward) @ outward.T
