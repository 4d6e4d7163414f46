"""Sums of products of bfloat16 matrices, in float32, and the layouts that their factors need.

The right factor is *paired*: its rows 2i and 2i + 1 are interleaved. The left one is a plain
matrix, unless it is transposed. Sizes are rounded up to whole tiles, so every buffer has `SLACK`
rows to spare.
"""

from fedmeta.core.arrays import Floats, Indices
from fedmeta.learning.accel.cpu.bfloat16 import tiles
from fedmeta.learning.accel.cpu.bfloat16.simd import Halves, dot, pair32, transpose16
from fedmeta.learning.accel.cpu.jit import kernel
from fedmeta.learning.accel.cpu.simd import full32, load32, store
from fedmeta.models.conv4 import FILTERS

SLACK = 32


@kernel
def add_products(
    c: Floats,
    a: Halves,
    b: Halves,
    terms: Indices,
    shape: tuple[int, int, int],
    a_pitch: int,
    start_at_zero: bool,
    has_tiles: bool,
) -> None:
    """Add to `c` a product for each of `terms`, which start with offsets into `a` and `b`.

    A term's other two numbers are the start and end of the rows of `a` that are not zero.
    `shape` is (rows, depth, columns), and the columns are a multiple of 32. What lies past the
    depth, up to a multiple of 32, must be zero in one factor and finite in the other.
    """
    if has_tiles:
        _by_tiles(c, a, b, terms, shape, a_pitch, start_at_zero)
    else:
        by_vectors(c, a, b, terms, shape, a_pitch, 2, start_at_zero)


@kernel
def _by_tiles(
    c: Floats,
    a: Halves,
    b: Halves,
    terms: Indices,
    shape: tuple[int, int, int],
    a_pitch: int,
    start_at_zero: bool,
) -> None:
    rows, depth, columns = shape
    for row in range(0, rows, 32):
        for column in range(0, columns, 32):
            if start_at_zero:
                tiles.clear()
            else:
                tiles.load_sums(c, row * columns + column, columns)
            for term in range(len(terms)):
                left, right = terms[term, 0] + row * a_pitch, terms[term, 1] + 2 * column
                for k in range(0, depth, 32):
                    tiles.add_product(a, left + k, b, right + k * columns, a_pitch // 2, columns)
            tiles.store_sums(c, row * columns + column, columns)


@kernel
def by_vectors(
    c: Floats,
    a: Halves,
    b: Halves,
    terms: Indices,
    shape: tuple[int, int, int],
    a_pitch: int,
    a_step: int,
    start_at_zero: bool,
) -> None:
    """Eight rows of 32 sums stay in registers. A row's pairs in `a` are `a_step` apart."""
    rows, depth, n = shape
    for column in range(0, n, 32):
        for row in range(0, rows, 8):
            out = row * n + column
            if start_at_zero:
                s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = full32(0)
            else:
                s0, s1, s2 = load32(c, out), load32(c, out + n), load32(c, out + 2 * n)
                s3, s4, s5 = load32(c, out + 3 * n), load32(c, out + 4 * n), load32(c, out + 5 * n)
                s6, s7 = load32(c, out + 6 * n), load32(c, out + 7 * n)
            for term in range(len(terms)):
                if row + 8 <= terms[term, 2] or row >= terms[term, 3]:
                    continue
                left, right = terms[term, 0] + row * a_pitch, terms[term, 1] + 2 * column
                for _ in range(0, depth, 2):
                    s0 = dot(a, left, b, right, s0)
                    s1 = dot(a, left + a_pitch, b, right, s1)
                    s2 = dot(a, left + 2 * a_pitch, b, right, s2)
                    s3 = dot(a, left + 3 * a_pitch, b, right, s3)
                    s4 = dot(a, left + 4 * a_pitch, b, right, s4)
                    s5 = dot(a, left + 5 * a_pitch, b, right, s5)
                    s6 = dot(a, left + 6 * a_pitch, b, right, s6)
                    s7 = dot(a, left + 7 * a_pitch, b, right, s7)
                    left += a_step
                    right += 2 * n
            store(c, out, s0)
            store(c, out + n, s1)
            store(c, out + 2 * n, s2)
            store(c, out + 3 * n, s3)
            store(c, out + 4 * n, s4)
            store(c, out + 5 * n, s5)
            store(c, out + 6 * n, s6)
            store(c, out + 7 * n, s7)


@kernel
def add_transposed_product(
    c: Floats, a: Halves, b: Halves, terms: Indices, depth: int, rows: int, pitch: int
) -> None:
    """Add `rows` rows of a.T @ b, for `terms[0, :2]`. Both are paired, so tiles cannot do this."""
    terms[0, 2], terms[0, 3] = 0, rows
    by_vectors(c, a, b, terms[:1], (rows, depth, FILTERS), 2, 2 * pitch, False)


@kernel
def pair_rows(out: Halves, matrix: Halves, rows: int, columns: int) -> None:
    """Lay out an even number of rows as a right factor."""
    for row in range(0, rows * columns, 2 * columns):
        for column in range(0, columns, 32):
            pair32(out, row + 2 * column, matrix, row + column, columns)


@kernel
def transpose(
    out: Floats | Halves, matrix: Floats | Halves, rows: int, columns: int, out_pitch: int
) -> None:
    """Transpose a matrix of pairs, or of float32 values. Its sides are multiples of 16."""
    size = 4 // matrix.itemsize
    for row in range(0, rows, 16):
        for column in range(0, columns, 16):
            target, source = column * out_pitch + row, row * columns + column
            transpose16(out, size * target, matrix, size * source, out_pitch, columns)
