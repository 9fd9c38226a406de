"""NumPy, JAX and PyTorch arrays alike: reading them without disturbing them.

Neither framework is imported here. If the user's code has not imported one, it has no such array.
"""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

Array = np.ndarray[Any, Any]
Kind = Literal["numpy", "jax", "torch"]

_CACHE_SIZED = 1 << 18  # elements
# NumPy's own test is ten times slower on 16-bit floats than a look at their exponent.
_EXPONENT_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}
_KINDS: dict[type, Kind | None] = {}


class NonFinite(NamedTuple):
    nans: int = 0
    infinities: int = 0

    def exceeds(self, other: NonFinite) -> bool:
        return self.nans > other.nans or self.infinities > other.infinities


def kind_of(value: object) -> Kind | None:
    cls = type(value)
    if cls not in _KINDS:
        _KINDS[cls] = _kind_of_class(value)
    kind = _KINDS[cls]
    return None if kind == "torch" and _is_hollow(value) else kind


def _is_hollow(tensor: Any) -> bool:
    """It has a shape and no values. FSDP frees a tensor's memory, and a read would then crash."""
    torch = sys.modules["torch"]
    if tensor.is_meta:
        return True
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    try:
        return bool(tensor.numel() and not tensor.untyped_storage().nbytes())
    except RuntimeError:  # it has no storage of its own, as under vmap
        return False


def _kind_of_class(value: object) -> Kind | None:
    if type(value) in weakref.ProxyTypes:  # it answers for another object, which may be gone
        return None
    if isinstance(value, np.ndarray | np.generic):
        return "numpy"
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax and isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        return None if is_reference(value) else "jax"
    if torch and isinstance(value, torch.Tensor):
        return None if is_lazy(value) else "torch"
    return None


def is_lazy(value: object) -> bool:
    """Whether `value` is a weight of a lazy torch module, which its first call will make."""
    torch = sys.modules.get("torch")
    return bool(torch and issubclass(type(value), torch.nn.parameter.UninitializedTensorMixin))


def is_reference(value: object) -> bool:
    """Whether `value` is one of JAX's mutable arrays, which has to be read with `[...]`."""
    return type(value).__name__ == "Ref" and type(value).__module__.startswith("jax")


def is_inexact(value: Any) -> bool:
    """Whether `value` is a number or an array that could hold NaN."""
    kind = kind_of(value)
    if kind == "torch":
        return bool(value.is_floating_point() or value.is_complex())
    return _is_inexact_dtype(value.dtype) if kind else issubclass(type(value), float | complex)


def size_of(value: Any) -> int:
    return math.prod(getattr(value, "shape", ()))


def to_host(value: Any) -> Array:
    """The values as a NumPy array. It may be a view: holding one stops JAX from donating."""
    if kind_of(value) != "torch":
        return np.asarray(value)
    tensor = _dense(value)
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    # A tensor that NumPy has seen can never be resized again, so NumPy gets a copy.
    host: Array = tensor.to("cpu", copy=True).resolve_conj().resolve_neg().numpy()
    return host


def to_float(value: Any) -> float:
    """The mean of a number or an array."""
    with np.errstate(all="ignore"):
        return float(np.real(widened(to_host(value))).mean(dtype=np.float64))


def widened(host: Array) -> Array:
    """`host` in a dtype that NumPy computes with at full speed."""
    narrow = host.dtype.itemsize < 4 and _is_inexact_dtype(host.dtype)
    return host.astype(np.float32) if narrow else host


def count_non_finite(values: Sequence[Any]) -> list[NonFinite]:
    """Arrays on an accelerator are examined there, all before the first answer is awaited."""
    verdicts = [surely_finite(value) for value in values]
    return [
        NonFinite() if verdict else _count(value)
        for value, verdict in zip(values, verdicts, strict=True)
    ]


def surely_finite(value: Any) -> Any:
    """Something that is true only if `value` holds neither NaN nor an infinity."""
    if not is_inexact(value):
        return True
    kind = kind_of(value)
    if kind == "torch":
        tensor = _dense(value)
        return (tensor.float() if tensor.element_size() == 1 else tensor).sum().isfinite()
    if kind == "jax" and value.is_deleted():
        return True
    if kind == "jax" and not _is_on_one_cpu(value):
        return _finite_on_device()(value)
    flat = np.asarray(value).ravel("K")
    pieces = (flat[start : start + _CACHE_SIZED] for start in range(0, flat.size, _CACHE_SIZED))
    if flat.itemsize == 2 and (exponent := _EXPONENT_BITS.get(flat.dtype.name)):
        return all((piece.view(np.uint16) & exponent).max() < exponent for piece in pieces)
    return all(np.isfinite(piece).all() for piece in pieces)


def type_text(value: Any) -> str:
    """`float32[8,4]`."""
    dtype = str(getattr(value, "dtype", type(value).__name__)).removeprefix("torch.")
    return f"{dtype}[{','.join(map(str, getattr(value, 'shape', ())))}]".removesuffix("[]")


def describe(value: Any) -> str:
    """`float32[8,4] from -1.5 to 3 with 2 NaN`."""
    host = widened(to_host(value))
    if host.size == 1:
        return f"{type_text(value)} {number_text(host.item())}"
    finite = host[np.isfinite(host)] if host.dtype.kind in "biuf" else np.empty(0)
    parts = [type_text(value)]
    if finite.size:
        parts.append(f"from {number_text(finite.min())} to {number_text(finite.max())}")
    if any(count := _count(host)):
        parts.append(f"with {count_text(count)}")
    return " ".join(parts)


def count_text(count: NonFinite) -> str:
    pairs = zip(count, ("NaN", "infinite"), strict=True)
    return " and ".join(f"{number:,} {name}" for number, name in pairs if number)


def number_text(number: Any) -> str:
    if isinstance(number, bool | int | np.bool_ | np.integer):
        return str(number)
    return f"{number:.4g}".replace("nan", "NaN")


def _count(value: Any) -> NonFinite:
    host = widened(to_host(value))
    nans = int(np.count_nonzero(np.isnan(host)))
    return NonFinite(nans, host.size - int(np.count_nonzero(np.isfinite(host))) - nans)


def _dense(tensor: Any) -> Any:
    """The elements that this process stores."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # a DTensor
        tensor = tensor.to_local()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    is_packed = tensor.is_nested or str(tensor.layout).startswith("torch.sparse")
    return tensor.values() if is_packed else tensor


def _is_on_one_cpu(array: Any) -> bool:
    devices = array.sharding.device_set
    return len(devices) == 1 and next(iter(devices)).platform == "cpu"


@functools.cache
def _finite_on_device() -> Any:
    jax = sys.modules["jax"]
    return jax.jit(lambda array: jax.numpy.isfinite(array).all())


@functools.cache
def _is_inexact_dtype(dtype: Any) -> bool:
    # To NumPy, bfloat16 and the 8-bit floats are no floats; a PRNG key's dtype has no kind.
    return isinstance(dtype, np.dtype) and (dtype.kind in "fc" or "float" in dtype.name)
