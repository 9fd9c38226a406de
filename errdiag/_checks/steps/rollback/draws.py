"""Lets a step that is run again draw the same items from the iterators that it uses."""

from __future__ import annotations

import io
from collections.abc import Container, Iterable, Iterator
from typing import Any

from errdiag._checks.steps.rollback.roots import Root
from errdiag._checks.steps.rollback.snapshot import Snapshot
from errdiag._values.classes import is_user_class
from errdiag._values.members import namespace_of
from errdiag._values.objects import Leaf, leaves_of


class Recorded:
    """Stands in for an iterator, and keeps on the host what was drawn since the last copy."""

    __slots__ = ("_drawn", "_first", "_iterator", "_name", "_nbytes", "_position")

    def __init__(self, iterator: Iterator[Any], name: str) -> None:
        self._iterator, self._name = iterator, name
        self._drawn: list[Snapshot] = []
        self._first = self._position = self._nbytes = 0

    def __iter__(self) -> Recorded:
        return self

    def __next__(self) -> Any:
        if (at := self._position - self._first) < len(self._drawn):
            item = self._drawn[at].copy()[0]
        else:
            item = next(self._iterator)
            self._drawn.append(Snapshot([item]))
            self._nbytes += self._drawn[-1].nbytes
        self._position += 1
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


Positions = list[tuple[Recorded, int]]


class Draws:
    """The iterators in the step's variables, and in the attributes of the user's objects."""

    def __init__(self, roots: list[Root], holders: Iterable[Any], left_out: Container[int]) -> None:
        own = (namespace_of(h) for h in holders if is_user_class(type(h)))
        places = [*roots, *(Root(name, namespace) for namespace in own for name in namespace)]
        found = [p for p in places if _is_iterator(p.get()) and id(p.get()) not in left_out]
        self._places = [place for place in found if _is_plain(place.get())]
        self._recorded: list[Recorded] = []
        self.unrecorded = [place.path for place in found if place not in self._places]

    @property
    def nbytes(self) -> int:
        return sum(recorded._nbytes for recorded in self._recorded)

    def record(self) -> None:
        """Before each step, since the last may have started an iterator anew."""
        new: dict[int, Recorded] = {}
        for place in self._places:
            if _is_iterator(value := place.get()) and _is_plain(value):
                place.set(new.setdefault(id(value), Recorded(value, place.path)))
        self._recorded += new.values()

    def positions(self) -> Positions:
        return [(recorded, recorded._position) for recorded in self._recorded]

    @staticmethod
    def seek(positions: Positions) -> None:
        for recorded, position in positions:
            recorded._position = position

    def ahead(self) -> list[Leaf]:
        """The numbers of the items that will be drawn again."""
        return [
            leaf
            for recorded in self._recorded
            for item in recorded._drawn[recorded._position - recorded._first :]
            for leaf in leaves_of(item.copy()[0], f"next({recorded._name})", in_bulk=False)
        ]

    def forget_before(self, positions: Positions) -> None:
        for recorded, position in positions:
            del recorded._drawn[: position - recorded._first]
            recorded._first, recorded._nbytes = position, 0
        in_use = {id(place.get()) for place in self._places}
        self._recorded = [one for one in self._recorded if id(one) in in_use or one._drawn]


def _is_iterator(value: Any) -> bool:
    cls = type(value)
    return hasattr(cls, "__next__") and cls is not Recorded and not issubclass(cls, io.IOBase)


def _is_plain(iterator: Any) -> bool:
    """Whether drawing is all that it is for, so that the user's code cannot tell a stand-in."""
    module = type(iterator).__module__
    return module in ("builtins", "itertools") or module.startswith("torch.utils.data.")
