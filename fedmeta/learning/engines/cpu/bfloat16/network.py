"""Conv4's forward and backward passes over `scratch.weights`."""

from fedmeta.arrays import Floats, Indices
from fedmeta.learning.engines.cpu.bfloat16 import tiles
from fedmeta.learning.engines.cpu.bfloat16.convolution import (
    add_filter_gradient,
    convolve,
    gather_patches,
    round_pixels,
)
from fedmeta.learning.engines.cpu.bfloat16.layers import (
    activate,
    activate_backward,
    add_moments,
    finish_moments,
)
from fedmeta.learning.engines.cpu.bfloat16.plan import Plan, Scratch
from fedmeta.learning.engines.cpu.bfloat16.products import pair_rows, transpose
from fedmeta.learning.engines.cpu.bfloat16.simd import narrow, widen
from fedmeta.learning.engines.cpu.jit import kernel
from fedmeta.learning.engines.cpu.simd import full64, load64, store
from fedmeta.learning.models.conv4 import BLOCKS, FILTERS


@kernel
def _inputs(plan: Plan, number: int) -> tuple[int, int, int]:
    """Return a block's taps, the values that each reads, and their pitch. A patch is one tap."""
    if number:
        return 9, FILTERS, FILTERS
    return 1, 9 * plan.channels, plan.patch_pitch


@kernel
def forward(plan: Plan, scratch: Scratch, pixels: Floats, batch: Indices, support: int) -> None:
    """Embed `pixels[batch]` into `scratch.features`."""
    images, even = len(batch), len(batch) + len(batch) % 2
    if plan.has_tiles:
        tiles.configure(tiles.SHAPES, 0)
    round_pixels(plan, scratch.pixels, pixels, batch)
    for number in range(BLOCKS):
        block, statistics = plan.blocks[number], scratch.statistics[number]
        taps, depth, pitch = _inputs(plan, number)
        filters, first = scratch.filters[number], plan.offsets[3 * number]
        for i in range(0, taps * depth * FILTERS, FILTERS):
            narrow(filters, i, load64(scratch.weights, first + i))
        pair_rows(scratch.paired, filters, taps * pitch, FILTERS)
        statistics[:] = 0
        inputs = scratch.outputs if number else scratch.patches
        for y in range(len(block.forward)):
            line = block.forward[y]
            if not number:
                gather_patches(plan, inputs, scratch.pixels, y, line[1], even, pitch)
            convolve(scratch.convolved, inputs, line, even, depth, pitch, scratch, plan.has_tiles)
            add_moments(statistics, scratch.convolved, line, even, support)
        finish_moments(statistics, len(block.forward) ** 2 * support)
        activate(
            block, scratch, scratch.weights[plan.offsets[3 * number + 1] :], statistics, images
        )
    if plan.has_tiles:
        tiles.release()

    slots, row = plan.blocks[BLOCKS - 1].outputs, scratch.sums
    for image in range(images):
        for position in range(len(slots)):
            store(row, 0, widen(scratch.outputs, (slots[position] * even + image) * FILTERS))
            for channel in range(FILTERS):
                scratch.features[image, channel * len(slots) + position] = row[channel]


@kernel
def backward(plan: Plan, scratch: Scratch, images: int) -> None:
    """Carry `scratch.feature_gradient` back through the last `forward`, to `scratch.gradient`."""
    even, slots, sums = images + images % 2, plan.blocks[BLOCKS - 1].outputs, scratch.sums
    for image in range(images):
        for position in range(len(slots)):
            for channel in range(FILTERS):
                sums[channel] = scratch.feature_gradient[image, channel * len(slots) + position]
            narrow(
                scratch.output_errors, (slots[position] * even + image) * FILTERS, load64(sums, 0)
            )

    if plan.has_tiles:
        tiles.configure(tiles.SHAPES, 0)
    for number in range(BLOCKS - 1, -1, -1):
        block, affine = plan.blocks[number], plan.offsets[3 * number + 1]
        gradient, weights = scratch.gradient[affine:], scratch.weights[affine:]
        activate_backward(block, scratch, gradient, weights, scratch.statistics[number], images)
        _filter_gradient(plan, scratch, number, even)
        if number:
            for tap in range(0, 9 * FILTERS * FILTERS, FILTERS * FILTERS):
                filters = scratch.filters[number, tap:]
                transpose(scratch.paired[tap:], filters, FILTERS, FILTERS // 2, FILTERS)
            out, errors = scratch.output_errors, scratch.convolved
            for line in block.backward:
                convolve(out, errors, line, even, FILTERS, FILTERS, scratch, plan.has_tiles)
    if plan.has_tiles:
        tiles.release()


@kernel
def _filter_gradient(plan: Plan, scratch: Scratch, number: int, even: int) -> None:
    taps, depth, pitch = _inputs(plan, number)
    lines, sums, size = plan.blocks[number].forward, scratch.sums, pitch * FILTERS
    for i in range(0, taps * size, FILTERS):
        store(sums, i, full64(0))
    inputs = scratch.outputs if number else scratch.patches
    for y in range(len(lines)):
        if not number:
            gather_patches(plan, inputs, scratch.pixels, y, lines[y, 1], even, pitch)
        add_filter_gradient(inputs, lines[y], even, pitch, scratch, plan.has_tiles)
    upright = sums[taps * size :]
    for tap in range(taps):
        transpose(upright, sums[tap * size :], FILTERS, pitch, FILTERS)
        first = plan.offsets[3 * number] + tap * depth * FILTERS
        for i in range(0, depth * FILTERS, FILTERS):
            store(scratch.gradient, first + i, load64(upright, i))
