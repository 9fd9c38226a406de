"""A copy of some objects in host memory, which keeps none of their device memory alive."""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from errdiag._scan.steps import objects
from errdiag._scan.steps.arrays import is_reference, kind_of


class Snapshot:
    """`left_out` has the ids of objects to keep as they are, without a look inside."""

    def __init__(self, values: Sequence[Any], left_out: Container[int] = ()) -> None:
        self.nbytes = 0
        self.arrays = 0
        self._left_out = left_out
        self._saved: dict[int, _Saved] = {}
        self._visited: list[Any] = []  # so that no id is used twice while we copy
        self._mentions = 0
        self._values = [self._save(value, 0) for value in values]
        self._saved.clear()
        self._visited.clear()

    def restore(self, holders: Mapping[int, Any]) -> list[Any]:
        """Put the old contents back into the objects that still exist, and rebuild the others.

        A dict or a list allows no weak reference, so it is looked up by its id in `holders`.
        """
        return list(map(_Restoration(holders).of, self._values))

    def copy(self) -> list[Any]:
        """The values as they were, made anew."""
        return list(map(_Restoration(None).of, self._values))

    def _save(self, value: Any, depth: int) -> Any:
        if type(value) in objects.ATOMS or isinstance(value, np.generic):
            return value
        if id(value) in self._saved:
            self._mentions += 1
            return self._saved[id(value)]
        if id(value) in self._left_out or depth > objects.DEEPEST:
            return value
        self._visited.append(value)
        if kind := kind_of(value):
            saved = self._saved[id(value)] = _ARRAY_SAVERS[kind](value)
            self._mentions += 1
            self.arrays += 1
            self.nbytes += saved.nbytes
            return saved
        if is_reference(value):
            return _Rewindable(value, lambda old: value.__setitem__(..., old), np.array(value[...]))
        if generator := _save_generator(value):
            return generator
        return self._save_holder(value, depth) if objects.is_holder(value) else value

    def _save_holder(self, value: Any, depth: int) -> Any:
        if isinstance(value, tuple):
            members = [self._save(member, depth + 1) for member in value]
            has_parts = any(isinstance(member, _Saved) for member in members)
            return _Tuple(type(value), members) if has_parts else value
        holder = self._saved[id(value)] = _Holder(value)
        mentions = self._mentions
        holder.items = [(k, self._save(v, depth + 1)) for k, v in objects.items_of(value)]
        attributes = objects.attributes_of(value).items()
        holder.attributes = {name: self._save(v, depth + 1) for name, v in attributes}
        if self._mentions == mentions:  # no array below it, so holding it costs nothing
            holder.original = lambda: value
        return holder


class RandomState:
    """The global generators of Python, NumPy and PyTorch."""

    def __init__(self) -> None:
        self._parts: list[tuple[Callable[[Any], Any], Any]] = [
            (random.setstate, random.getstate()),
            (np.random.set_state, np.random.get_state()),
        ]
        if torch := sys.modules.get("torch"):
            self._parts.append((torch.set_rng_state, torch.get_rng_state()))
            if torch.cuda.is_initialized():
                self._parts.append((torch.cuda.set_rng_state, torch.cuda.get_rng_state()))

    def restore(self) -> None:
        for put, state in self._parts:
            put(state)


class _Restoration:
    def __init__(self, holders: Mapping[int, Any] | None) -> None:
        self.in_place = holders is not None
        self.holders = holders or {}
        self.done: dict[int, Any] = {}

    def of(self, saved: Any) -> Any:
        if not isinstance(saved, _Saved):
            return saved
        if id(saved) not in self.done:
            self.done[id(saved)] = saved.restore(saved.original() if self.in_place else None, self)
        return self.done[id(saved)]


class _Saved:
    nbytes = 0

    def __init__(self, value: Any = None) -> None:
        self.original: Callable[[], Any]
        try:
            self.original = weakref.ref(value)
        except TypeError:
            self.original = lambda: None

    def restore(self, original: Any, restoration: _Restoration) -> Any:
        """`original` is None if it is gone, or is to be left alone."""
        raise NotImplementedError


class _Tuple(_Saved):
    def __init__(self, cls: type[tuple[Any, ...]], members: list[Any]) -> None:
        super().__init__()
        self._cls, self._members = cls, members

    def restore(self, original: Any, restoration: _Restoration) -> Any:
        members = list(map(restoration.of, self._members))
        try:
            return tuple.__new__(self._cls, members)
        except TypeError:  # a tuple type written in C
            return self._cls(members)


class _Holder(_Saved):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.items: list[tuple[Any, Any]] = []
        self.attributes: dict[str, Any] = {}
        self._cls: Any = type(value)
        self._id = id(value)
        self._factory = value.default_factory if isinstance(value, defaultdict) else None
        self._longest = value.maxlen if isinstance(value, deque) else None

    def restore(self, original: Any, restoration: _Restoration) -> Any:
        if original is None and not isinstance(self.original, weakref.ref):
            original = restoration.holders.get(self._id)
        holder = original if type(original) is self._cls else self._blank()
        restoration.done[id(self)] = holder  # its members may refer back to it
        self._fill_items(holder, [(key, restoration.of(item)) for key, item in self.items])
        attributes = {name: restoration.of(item) for name, item in self.attributes.items()}
        for name, slot in objects.slots_of(self._cls).items():
            if name in attributes:
                slot.__set__(holder, attributes.pop(name))
        if self._cls.__dictoffset__:
            namespace = object.__getattribute__(holder, "__dict__")
            namespace.update(attributes)
            for name in namespace.keys() - attributes.keys():
                del namespace[name]
        return holder

    def _blank(self) -> Any:
        # A class's own __new__ may want arguments; that of its built-in base wants none.
        base: Any = next(b for b in self._cls.__mro__ if b.__module__ in _BUILT_IN_MODULES)
        blank = base.__new__(self._cls)
        if isinstance(blank, defaultdict):
            blank.default_factory = self._factory
        elif isinstance(blank, deque):
            deque.__init__(blank, (), self._longest)
        return blank

    @staticmethod
    def _fill_items(holder: Any, items: list[tuple[Any, Any]]) -> None:
        """Through the base class, since a subclass may forbid or reinterpret changes."""
        if isinstance(holder, dict):
            base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
            base.clear(holder)
            for key, item in items:
                base.__setitem__(holder, key, item)
        elif isinstance(holder, list | deque):
            base = list if isinstance(holder, list) else deque
            base.clear(holder)
            base.extend(holder, (item for _, item in items))


class _Rewindable(_Saved):
    """An object that is always kept, and has a way of its own to be set back."""

    def __init__(self, value: Any, put: Callable[[Any], Any], state: Any) -> None:
        super().__init__()
        self._value, self._put, self._state = value, put, state

    def restore(self, original: Any, restoration: _Restoration) -> Any:
        self._put(self._state)
        return self._value


class _NumPyArray(_Saved):
    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._copy = array.copy(order="K")
        self.nbytes = array.nbytes

    def restore(self, original: Any, restoration: _Restoration) -> Any:
        if original is None or original.shape != self._copy.shape:
            return self._copy.copy(order="K")
        if original.flags.writeable and original.tobytes() != self._copy.tobytes():
            original[...] = self._copy
        return original


class _JaxArray(_Saved):
    """Its sharding and its weak type come back too, or the step would be compiled again."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._host = None
        if array.is_deleted():
            self.original = lambda: array
            return
        from errdiag._scan.steps.for_jax.host import HostArray

        self._sharding = array.sharding if getattr(array, "committed", True) else None
        self._weak = getattr(array, "weak_type", False)
        self._host = HostArray.of(array, copy=True)
        self.nbytes = self._host.data.nbytes

    def restore(self, original: Any, restoration: _Restoration) -> Any:
        original = self.original()  # it cannot have changed, so even a copy may share it
        if self._host is None or (original is not None and not original.is_deleted()):
            return original
        return self._host.to_device(self._sharding, weak=self._weak)


class _Tensor(_Saved):
    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor)
        self._device = tensor.device
        self._requires_grad = tensor.requires_grad
        self._copy = tensor.detach().to("cpu", copy=True)
        self._is_leaf = tensor.is_leaf
        has_grad = tensor.is_leaf and tensor.grad is not None  # it may be accumulating
        self._grad = tensor.grad.detach().to("cpu", copy=True) if has_grad else None
        self.nbytes = tensor.numel() * tensor.element_size() * (1 + has_grad)

    def restore(self, original: Any, restoration: _Restoration) -> Any:
        if original is None or not self._is_leaf:
            original = self._copy.to(self._device, copy=True).requires_grad_(self._requires_grad)
        elif not self._copied_into(original):
            original.data = self._copy.to(self._device, copy=True)
        original.grad = None if self._grad is None else self._grad.to(self._device, copy=True)
        return original

    def _copied_into(self, tensor: Any) -> bool:
        if (tensor.shape, tensor.dtype) == (self._copy.shape, self._copy.dtype):
            with contextlib.suppress(RuntimeError):  # an expanded tensor cannot be written to
                tensor.data.copy_(self._copy)
                return True
        return False


_BUILT_IN_MODULES = ("builtins", "collections", "types")
_ARRAY_SAVERS: dict[str, Callable[[Any], _Saved]] = {
    "numpy": _NumPyArray,
    "jax": _JaxArray,
    "torch": _Tensor,
}


def _save_generator(value: Any) -> _Rewindable | None:
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Rewindable(value, lambda state: setattr(bits, "state", state), bits.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _Rewindable(value, value.setstate, value.getstate())
    torch = sys.modules.get("torch")
    if isinstance(value, np.random.RandomState) or (torch and isinstance(value, torch.Generator)):
        return _Rewindable(value, value.set_state, value.get_state())
    return None
