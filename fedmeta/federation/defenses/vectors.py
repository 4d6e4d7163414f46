"""Linear algebra on a round's updates, one to a row.

All of it is in float64, where no product of float32 values overflows, and by `einsum`, since the
last bits of a BLAS product depend on the number of threads.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Rows = NDArray[np.floating[Any]]


def norms(rows: Rows) -> Doubles:
    lengths: Doubles = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return lengths


def dots(rows: Rows, vector: Rows) -> Doubles:
    products: Doubles = np.einsum("ij,j->i", rows, vector, dtype=np.float64)
    return products


def combine(shares: Doubles, rows: Rows) -> Doubles:
    """Return the sum of the rows, each times its share."""
    total: Doubles = np.einsum("i,ij->j", shares, rows, dtype=np.float64)
    return total


def sign_sums(rows: Rows) -> Doubles:
    """Return by how many rows each column's positive values outnumber its negative ones."""
    votes: Doubles = np.sign(rows).sum(axis=0, dtype=np.float64)
    return votes


def gram(rows: Rows) -> Doubles:
    """Return the inner product of every pair of rows."""
    wide, products = np.asarray(rows, np.float64), np.empty((len(rows), len(rows)))
    for i, row in enumerate(wide):
        products[i, i:] = products[i:, i] = dots(wide[i:], row)
    return products


def cosines(rows: Rows) -> Doubles:
    """Return the cosine of every pair of rows. A row of zeros has 0 with all."""
    products = gram(rows)
    lengths = np.sqrt(products.diagonal())
    return np.clip(ratio(products, np.outer(lengths, lengths)), -1, 1)


def ratio(top: Doubles | float, bottom: Doubles) -> Doubles:
    """Divide, giving 0 where `bottom` is 0."""
    quotient: Doubles = np.divide(top, bottom, out=np.zeros_like(bottom), where=bottom > 0)
    return quotient


def zeros_of(shares: Doubles) -> list[int]:
    return [row for row, share in enumerate(shares) if share == 0]
