"""New characters and views of drawings, compiled whole so that threads need not share the GIL.

Each makes the random draws that NumPy's own calls would, in their order. Images are as in
`kernels`.
"""

import math
from pathlib import Path

import numpy as np
from numba.np.random.random_methods import random_interval

from fedmeta.core.arrays import Floats, Indices, Pixels, Rng
from fedmeta.core.jit import Compiler
from fedmeta.data import kernels
from fedmeta.data.kernels import interpolate, shift, walk

kernel = Compiler(Path(__file__), Path(kernels.__file__))

# A client with this many characters splices half of its classes; one with fewer, more.
_HALF_SPLICED_AT = 25
# A warp blurs a drawing, and those in use are sharp. So this share is only moved by whole pixels.
_SHARP = 0.35
_SHADES = np.arange(256, dtype=np.float32) / np.float32(255)


@kernel
def choose(rng: Rng, population: int, count: int) -> Indices:
    """Return NumPy's `choice(population, count, replace=False)`, which Numba lacks."""
    if population > 10_000 and count > population // 50:
        chosen = np.arange(population)
    else:  # Floyd's algorithm
        chosen = np.empty(count, np.int64)
        for i in range(count):
            chosen[i] = rng.integers(0, population - count + i + 1)
            for earlier in range(i):
                if chosen[earlier] == chosen[i]:
                    chosen[i] = population - count + i
    for i in range(len(chosen) - 1, max(len(chosen) - count, 1) - 1, -1):
        other = rng.integers(0, i + 1)
        chosen[i], chosen[other] = chosen[other], chosen[i]
    return chosen[len(chosen) - count :]


@kernel
def _choose_drawings(rng: Rng, starts: Indices, character: int, out: Indices) -> None:
    """Fill `out` with places among the client's drawings, as `choose_drawings` would."""
    order = np.arange(starts[character], starts[character + 1])
    # This is `rng.shuffle`, which Numba takes seconds to compile, and which runs more slowly.
    for i in range(len(order) - 1, 0, -1):
        other = np.int64(random_interval(rng.bit_generator, i))
        order[i], order[other] = order[other], order[i]
    for shot in range(len(out)):
        out[shot] = order[shot % len(order)]


@kernel
def new_characters(
    rng: Rng, out: Floats, drawings: Pixels, starts: Indices, orientations: int, shots: int
) -> None:
    """Fill `out` as `views.new_characters` says. `starts` divides `drawings` by character."""
    characters, ways, side, channels = (
        len(starts) - 1,
        len(out) // shots,
        out.shape[1],
        out.shape[3],
    )
    classes, centre = orientations * characters, (side - 1) / 2
    count = min(math.ceil(ways * characters / (characters + _HALF_SPLICED_AT)), classes)
    whole, picks = choose(rng, classes, count), np.zeros((2, shots), np.int64)
    source, target = drawings.reshape(-1), out.reshape(-1)
    for way in range(ways):
        parts = whole[way : way + 1] if way < count else choose(rng, classes, 2)
        for part in range(len(parts)):
            _choose_drawings(rng, starts, parts[part] // orientations, picks[part])
        angle, height = 0.0, -math.inf  # the line that joins the parts
        if way >= count:
            angle, height = rng.uniform(0, 2 * math.pi), rng.uniform(-2, 2)
        cosine, sine = math.cos(angle), math.sin(angle)
        a, a_down, a_across = walk(parts[0] % orientations, side)
        b, b_down, b_across = walk(parts[-1] % orientations, side)
        for shot in range(shots):
            for y in range(side):
                first = picks[0, shot] * side * side + a + y * a_down
                second = picks[1, shot] * side * side + b + y * b_down
                written = ((way * shots + shot) * side + y) * side
                for channel in range(channels):
                    for x in range(side):
                        is_second = cosine * (y - centre) + sine * (x - centre) <= height
                        read = second + x * b_across if is_second else first + x * a_across
                        shade = _SHADES[source[np.uint64(read * channels + channel)]]
                        target[np.uint64((written + x) * channels + channel)] = shade


@kernel
def move(rng: Rng, out: Floats, images: Floats, distortion: float, most: int) -> None:
    """Move each image by up to `most` pixels, and warp most by the identity +- `distortion`."""
    count, side = images.shape[:2]
    corners, is_sharp = np.empty((2, count), np.int64), np.empty(count, np.bool_)
    for i in range(2 * count):
        corners[i // count, i % count] = rng.integers(0, 2 * most + 1)
    for image in range(count):
        is_sharp[image] = rng.random() < _SHARP
    linear, sources = np.empty((count, 4), np.float32), np.full(side + 2 * most, -1)
    for image in range(count):
        for i in range(0 if is_sharp[image] else 4):
            linear[image, i] = (i % 3 == 0) + rng.uniform(-distortion, distortion)
    for i in range(side):
        sources[most + i] = i

    places, moves = np.empty((1, 2, side * side), np.float32), np.empty((1, 2, 1), np.float32)
    corner, grid = np.empty((2, 1), np.int64), np.empty((2, side * side), np.float32)
    for i in range(side * side):
        grid[0, i], grid[1, i] = i // side - (side - 1) / 2, i % side - (side - 1) / 2
    for image in range(count):
        view, source = out[image : image + 1], images[image : image + 1]
        if is_sharp[image]:
            corner[0, 0], corner[1, 0] = corners[0, image], corners[1, image]
            shift(view, source, sources, corner)
            continue
        for axis in range(2):
            moves[0, axis, 0] = rng.uniform(-most, most) + (side + 1) / 2
            by_row, by_column = linear[image, 2 * axis], linear[image, 2 * axis + 1]
            for i in range(side * side):
                places[0, axis, i] = by_row * grid[0, i] + by_column * grid[1, i]
        interpolate(view, source, places, moves)


@kernel
def moved_characters(
    rng: Rng,
    out: Floats,
    drawings: Pixels,
    starts: Indices,
    orientations: int,
    shots: int,
    distortion: float,
    most: int,
) -> None:
    """Fill each batch of `out` with views of new characters."""
    still = np.empty(out.shape[1:], np.float32)
    for batch in range(len(out)):
        new_characters(rng, still, drawings, starts, orientations, shots)
        move(rng, out[batch], still, distortion, most)
