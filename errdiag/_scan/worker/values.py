"""The slow, exact looks at a sample's values: where NaN is, and whether two samples are equal."""

from __future__ import annotations

import cmath
import contextlib
import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

from errdiag._failure import Failure
from errdiag._scan.schema import ROOT, is_exempt
from errdiag._scan.worker.arrays import as_numpy, count_non_finite, library_of
from errdiag._scan.worker.context import identifying
from errdiag._scan.worker.discovery import has_base
from errdiag._scan.worker.walk import PLAIN, leaves
from errdiag._text import counted, encodable


def find_non_finite(sample: object, exempt: list[str]) -> Iterator[Failure]:
    """One failure for each field that holds NaN or infinity."""
    totals: dict[str, list[int]] = {}
    for name, value in leaves(sample):
        for position, number in enumerate(_count(value)):
            totals.setdefault(name, [0, 0, 0])[position] += number
    for name, (nans, infinities, size) in totals.items():
        if (nans or infinities) and not is_exempt(name, exempt):
            subject = "the sample" if name == ROOT else name
            found = [f"{nans:,} NaN"] * bool(nans) + [f"{infinities:,} infinite"] * bool(infinities)
            message = f"{subject} holds {' and '.join(found)} among {counted(size, 'value')}"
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
    for name, value in leaves(sample):
        digest.update(ascii(name).encode())
        digest.update(_bytes_of(value))
    return int.from_bytes(digest.digest(), "little")


def _count(value: Any) -> tuple[int, ...]:
    if type(value) in PLAIN:
        return ()
    if isinstance(value, float | complex):
        return cmath.isnan(value), cmath.isinf(value), 1
    library = library_of(value)
    values = as_numpy(value, library) if library else None
    if values is None:
        return ()
    if values.dtype == object:
        counts = [c for _, item in leaves(values.ravel().tolist()) if (c := _count(item))]
        return tuple(map(sum, zip(*counts, strict=True)))
    return *count_non_finite(values), values.size


def _bytes_of(value: Any) -> bytes:
    if type(value) in PLAIN or type(value) is float:
        return value if type(value) is bytes else ascii(value).encode()
    with contextlib.suppress(Exception):
        library = library_of(value)
        values = as_numpy(value, library) if library else None
        if values is not None and not values.dtype.hasobject:
            return bytes(values.tobytes())
        return pickle.dumps(value)
    return ascii(value).encode()
