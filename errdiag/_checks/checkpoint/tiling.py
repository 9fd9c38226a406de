"""Whether the chunks of a tensor cover each of its elements exactly once, in linear time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from itertools import product

from errdiag._checks.checkpoint.faults import Damage
from errdiag._checks.checkpoint.tensors import Shape, Tensor, show

Box = tuple[Shape, Shape]  # offsets and sizes

_MOST_SPLIT_AXES = 8  # a box has 2**n corners; beyond this, only volumes are compared


def check_tiling(tensor: Tensor, boxes: Collection[Box]) -> None:
    name, shape = tensor.name, tensor.shape
    if len(boxes) == 1 and ((0,) * len(shape), shape) in boxes:
        return
    filled = {box for box in boxes if math.prod(box[1])}  # a replica counts once
    for offsets, sizes in filled:
        ends = map(sum, zip(offsets, sizes, strict=False))
        if not len(offsets) == len(sizes) == len(shape) or any(map(int.__gt__, ends, shape)):
            text = f"has a chunk of {name}, {show(sizes)} at {show(offsets)}, that lies outside"
            raise Damage("bad-metadata", f"{text} {show(shape)}", name)
    covered = sum(math.prod(sizes) for _, sizes in filled)
    if covered < tensor.elements:
        text = f"has chunks for only {covered:,} of the {tensor.elements:,} elements of {name}"
        raise Damage("incomplete-tensor", text, name)
    if covered > tensor.elements or (filled and not _corners_cancel(shape, filled)):
        raise Damage("bad-metadata", f"has chunks of {name} that overlap", name)


def _corners_cancel(shape: Shape, boxes: set[Box]) -> bool:
    """Whether the boxes sum to the whole. Each is a signed sum of orthants at its corners."""
    axes = [a for a, size in enumerate(shape) if any(sizes[a] != size for _, sizes in boxes)]
    if len(axes) > _MOST_SPLIT_AXES:
        return True
    signs = [math.prod(choice) for choice in product((1, -1), repeat=len(axes))]
    total: Counter[Shape] = Counter()
    whole = ((0,) * len(shape), shape)
    for weight, (offsets, sizes) in [(-1, whole), *((1, box) for box in boxes)]:
        corners = product(*((offsets[a], offsets[a] + sizes[a]) for a in axes))
        for corner, sign in zip(corners, signs, strict=True):
            total[corner] += weight * sign
    return not any(total.values())
