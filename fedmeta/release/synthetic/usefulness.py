"""How much of each sensitive column the copies keep."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import ndtri, rel_entr

from fedmeta.release.synthetic.combining import interval_overlap
from fedmeta.release.synthetic.notice import Marked
from fedmeta.release.synthetic.synthesis import SyntheticTable
from fedmeta.release.synthetic.variables import Columns, Indices, Reals, Variable, encode

_COMMONEST = 20  # categories that are looked at one by one
_Z = float(ndtri(0.975))


@dataclass(frozen=True, repr=False)
class Utility(Marked):
    """One sensitive column's scores, each from 0 to 1, where 1 is best.

    Attributes:
        overlap: Of the real and the combined 95% interval of the mean. For categories, the average
            over the shares of the 20 commonest. None if a copy has too few values.
        kl_score: exp(-KL(real, copy)) over deciles or categories, averaged over the copies.
        pair_score: The lowest such score of this column jointly with one other, if there is one.
        pair: That other column.
        adjusted: Whether the full combining rule gave no positive variance for some interval.
        bins: The deciles, or the commonest categories.
        real_shares, synthetic_shares: The share of rows in each of `bins`.
    """

    overlap: float | None
    kl_score: float
    pair_score: float | None
    pair: str | None
    adjusted: bool
    bins: list[str] = field(repr=False)
    real_shares: list[float] = field(repr=False)
    synthetic_shares: list[float] = field(repr=False)


def utility(table: Columns, made: SyntheticTable) -> dict[str, Utility]:
    """Score each sensitive column of the copies against the real table."""
    names = [*made.identifying, *made.sensitive]
    variables = {each.name: each for each in encode(table, made.copies, names, made.categorical)}
    binned = {name: _binned(each) for name, each in variables.items()}
    scores = {}
    for name in made.sensitive:
        variable, (bins, codes) = variables[name], binned[name]
        pairs = {
            other: _kl_score([a * len(labels) + b for a, b in zip(codes, theirs, strict=True)])
            for other, (labels, theirs) in binned.items()
            if other != name
        }
        pair = min(pairs, key=pairs.__getitem__, default=None)
        parts = variable.parts
        if variable.labels is None:
            overlaps = [_overlap([each[~np.isnan(each)] for each in parts], made)]
        else:
            levels = range(min(len(bins), _COMMONEST))
            overlaps = [_overlap([1.0 * (each == i) for each in codes], made) for i in levels]
        known = [each for each in overlaps if each is not None]
        shares = np.array([np.bincount(each, minlength=len(bins)) / len(each) for each in codes])
        scores[name] = Utility(
            overlap=float(np.mean([overlap for overlap, _ in known])) if known else None,
            kl_score=_kl_score([p.astype(np.intp) for p in parts] if variable.labels else codes),
            pair_score=None if pair is None else pairs[pair],
            pair=pair,
            adjusted=any(adjusted for _, adjusted in known),
            bins=bins,
            real_shares=shares[0].tolist(),
            synthetic_shares=shares[1:].mean(axis=0).tolist(),
        )
    return scores


def _overlap(samples: list[Reals], made: SyntheticTable) -> tuple[float, bool] | None:
    if min(map(len, samples)) < 2:
        return None
    mean, *means = (float(each.mean()) for each in samples)
    variance, *variances = (float(each.var(ddof=1)) / len(each) for each in samples)
    combined, half = made.combine(means, variances), _Z * variance**0.5
    return interval_overlap((mean - half, mean + half), combined.interval), combined.adjusted


def _kl_score(codes: list[Indices]) -> float:
    size = max(int(each.max()) for each in codes) + 1
    counts = np.array([np.bincount(each, minlength=size) for each in codes])
    smoothed = counts[:, counts.any(axis=0)] + 0.5
    shares = smoothed / smoothed.sum(axis=1, keepdims=True)
    return float(np.exp(-rel_entr(shares[0], shares[1:]).sum(axis=1)).mean())


def _binned(variable: Variable) -> tuple[list[str], list[Indices]]:
    """Return the bins' names, and each row's bin in the real table and in every copy."""
    parts = variable.parts
    if variable.labels is not None:
        counts = np.bincount(variable.real.astype(np.intp), minlength=len(variable.labels))
        order = np.argsort(-counts, kind="stable")
        labels = [variable.labels[index] for index in order[:_COMMONEST]]
        names = ["(missing)" if label is None else str(label) for label in labels]
        places = order.argsort().clip(max=_COMMONEST)
        if len(order) > _COMMONEST:
            names.append("(others)")
        return names, [places[each.astype(np.intp)] for each in parts]
    present = variable.real[~np.isnan(variable.real)]
    if not len(present):
        return ["(missing)", "any"], [(~np.isnan(each)).astype(np.intp) for each in parts]
    edges = np.unique(np.quantile(present, np.arange(1, 10) / 10, method="inverted_cdf"))
    if edges[-1] == present.max():  # or a column of 5% zeros and 95% ones would have one bin
        edges = np.unique([*edges[:-1], present[present < edges[-1]].max(initial=present.min())])
    names = [f"≤ {edge:.6g}" for edge in edges] + [f"> {edges[-1]:.6g}"]
    codes = [np.where(np.isnan(each), len(names), edges.searchsorted(each)) for each in parts]
    has_gaps = any(np.isnan(each).any() for each in parts)
    return [*names, "(missing)"] if has_gaps else names, codes
