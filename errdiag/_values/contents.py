"""The slow, exact looks at a sample's values: where NaN is, and whether two samples are equal."""

from __future__ import annotations

import cmath
import contextlib
import hashlib
import pickle
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any

from errdiag._core.failure import Failure
from errdiag._core.text import counted, encodable
from errdiag._diagnose.context import identifying
from errdiag._values.arrays import as_numpy, library_of
from errdiag._values.children import PLAIN, SCALARS, Unopened
from errdiag._values.classes import has_base
from errdiag._values.non_finite import NonFinite, count_on_host
from errdiag._values.paths import ROOT, is_exempt
from errdiag._values.walk import leaves

_DEEPEST_ARRAYS = 8  # an array of objects can hold itself


def find_non_finite(
    sample: object, exempt: list[str], on_unopened: Callable[[str, Unopened], None]
) -> Iterator[Failure]:
    """One failure for each field that holds NaN or infinity."""
    totals: dict[str, list[int]] = {}
    for name, leaf in leaves(sample):
        for value in _contents(leaf):
            if isinstance(value, Unopened):
                on_unopened(name, value)
            for position, number in enumerate(_count(value)):
                totals.setdefault(name, [0, 0, 0])[position] += number
    for name, (nans, infinities, size) in totals.items():
        if (nans or infinities) and not is_exempt(name, exempt):
            subject = "the sample" if name == ROOT else name
            message = (
                f"{subject} holds {NonFinite(nans, infinities)} among {counted(size, 'value')}"
            )
            if size == 1:
                message = f"{subject} is {'NaN' if nans else 'infinite'}"
            yield Failure("non-finite", encodable(message), field=encodable(name))


def undecodable_image(sample: object) -> tuple[str, str | None] | None:
    """The field and the file of the image that a walk of `sample` failed on."""
    with contextlib.suppress(Exception):
        for name, value in leaves(sample):
            # A lazy image keeps its list of tiles until it has been decoded.
            if has_base(value, "PIL", "Image") and getattr(value, "tile", None):
                file = identifying("image", value)
                return encodable(name), None if file is None else str(file)
    return None


def content_digest(sample: object) -> int:
    """Equal for equal samples, in any process."""
    digest = hashlib.blake2b(digest_size=8)
    for name, leaf in leaves(sample, with_keys=True):
        digest.update(ascii(name).encode())
        for value in _contents(leaf):
            digest.update(_bytes_of(value))
            digest.update(b",")
    return int.from_bytes(digest.digest(), "little")


def _contents(leaf: Any, depth: int = 0) -> Iterator[Any]:
    """A leaf as scalars and NumPy arrays of plain values, as far as it can be had."""
    library = None if type(leaf) in SCALARS else library_of(leaf)
    if has_base(leaf, "PIL", "Image") and leaf.mode == "F":
        import numpy as np

        leaf, library = np.asarray(leaf), "numpy"
    if library is None:
        yield leaf
    elif (values := as_numpy(leaf, library)) is None or depth > _DEEPEST_ARRAYS:
        yield Unopened(type(leaf).__name__)
    elif not values.dtype.hasobject:
        yield values
    elif set(map(type, items := values.ravel().tolist())) <= PLAIN:
        yield ascii(items)  # a column of text, in one step
    else:
        for _, item in leaves(items):
            yield from _contents(item, depth + 1)


def _count(value: Any) -> tuple[int, ...]:
    if type(value) in PLAIN:
        return ()
    if isinstance(value, float | complex):
        return cmath.isnan(value), cmath.isinf(value), 1
    if isinstance(value, Decimal):
        return value.is_nan(), value.is_infinite(), 1
    return (*count_on_host(value), value.size) if has_base(value, "numpy", "ndarray") else ()


def _bytes_of(value: Any) -> bytes:
    if type(value) in SCALARS:
        return value if type(value) is bytes else ascii(value).encode()
    if has_base(value, "numpy", "ndarray"):
        return f"{value.dtype}{value.shape}".encode() + bytes(value.tobytes())
    name = type(value).__name__
    if isinstance(value, Unopened):
        name, value = value.type_name, value.value
    with contextlib.suppress(Exception):
        return bytes(value.tobytes()) if has_base(value, "PIL", "Image") else pickle.dumps(value)
    return ascii(name).encode()  # its repr may show an address
