"""Looks at the weights that PyTorch's optimizers hold: this rank's part, with no collective."""

from __future__ import annotations

import gc
import itertools
import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from errdiag._probes.gauges import rate_of

_LARGEST_CANARY = 1 << 16


class Weights:
    """`last_chance` is called as an optimizer goes, while its weights can still be looked at."""

    def __init__(self, torch: Any, last_chance: Callable[[], None]) -> None:
        self._torch, self._last_chance = torch, last_chance
        self._groups: dict[int, list[dict[str, Any]]] = {}  # by the optimizer's id
        self._canaries: dict[int, Any] = {}

    def add(self, optimizer: Any) -> None:
        key = id(optimizer)
        if key not in self._groups:
            weakref.finalize(optimizer, self._release, key)
        self._groups[key] = optimizer.param_groups

    def _release(self, key: int) -> None:
        self._last_chance()
        self._groups.pop(key, None)
        self._canaries.pop(key, None)

    def canary(self, optimizer: Any) -> tuple[Any, Any] | None:
        """A reference to the first small weight, and its sum. A bad gradient flows back to it."""
        key = id(optimizer)
        if key not in self._canaries:
            held = (p for group in optimizer.param_groups for p in group["params"])
            small = (p for p in held if p.requires_grad and 0 < _size(p) <= _LARGEST_CANARY)
            self._canaries[key] = next(((p, weakref.ref(p)) for p in small), (None, None))
        weight, reference = self._canaries[key]
        if weight is None or not (local := _local(weight)).untyped_storage().nbytes():
            return None
        return reference, local.sum(dtype=self._torch.float32)

    def rate(self) -> float | None:
        return rate_of(self._all_groups())

    def _all_groups(self) -> Iterator[dict[str, Any]]:
        return itertools.chain(*self._groups.values())

    def __iter__(self) -> Iterator[Any]:
        return (p for group in self._all_groups() for p in group["params"] if p.requires_grad)

    def spoiled(self) -> Any:
        """The first weight that holds a NaN or an infinity, or None."""
        return self._first_bad([(weight, _local(weight)) for weight in self if _size(weight)])

    def with_a_bad_gradient(self) -> Any:
        graded = (w for w in self if w.grad is not None and _size(w.grad))
        return self._first_bad([(weight, _local(weight.grad)) for weight in graded])

    def _first_bad(self, pairs: list[tuple[Any, Any]]) -> Any:
        """Each is a weight, and the values to look at."""
        if not pairs:
            return None
        norms = read_scalars(self._torch, self._torch._foreach_norm([part for _, part in pairs]))
        # In half precision the norm of finite weights may overflow.
        suspects = (p for p, norm in zip(pairs, norms, strict=True) if not math.isfinite(norm))
        return next((weight for weight, part in suspects if not part.isfinite().all()), None)

    def name_of(self, weight: Any) -> str:
        """Its longest path in any module."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            modules = [x for x in gc.get_objects() if issubclass(type(x), self._torch.nn.Module)]
        whole = (module for module in modules if _is_the_users(module))
        names = (name for m in whole for name, p in m.named_parameters() if p is weight)
        return max(names, key=len, default="a weight")


def read_scalars(torch: Any, scalars: Sequence[Any]) -> list[float]:
    """Their values, with one transfer for each device and dtype."""
    kinds = defaultdict(list)
    for place, scalar in enumerate(scalars):
        if type(scalar) is not float:
            kinds[scalar.device, scalar.dtype, scalar.shape].append(place)
    values = list(scalars)
    for places in kinds.values():
        read = torch.stack([scalars[place] for place in places]).reshape(-1).tolist()
        for place, value in zip(places, read, strict=True):
            values[place] = value
    return values


def _is_the_users(module: Any) -> bool:
    """A compiled graph holds the same weights under names of its own."""
    is_graph = any(base.__name__ == "GraphModule" for base in type(module).__mro__)
    return "_parameters" in vars(module) and not is_graph


def _local(weight: Any) -> Any:
    return getattr(weight, "_local_tensor", weight).detach()


def _size(weight: Any) -> int:
    """How many elements can be read. FSDP and DeepSpeed free the storage under a parameter."""
    local = getattr(weight, "_local_tensor", weight)
    is_plain = type(local).__module__.startswith("torch") and not (local.is_meta or local.is_sparse)
    if not (is_plain and local.is_floating_point() and local.element_size() > 1):
        return 0
    return int(local.numel()) if local.untyped_storage().nbytes() else 0
