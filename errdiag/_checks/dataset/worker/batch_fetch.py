"""`__getitems__`, which a DataLoader calls in place of `__getitem__` wherever it finds one."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from errdiag._checks.dataset.schema import DTYPE, KEYS, KIND, Schema
from errdiag._checks.dataset.worker.layouts import LayoutRecorder
from errdiag._core.failure import Failure
from errdiag._core.ranges import IndexSet
from errdiag._values.classes import is_user_class
from errdiag._values.members import attributes_of
from errdiag._values.paths import ROOT
from errdiag._values.walk import Layout

CAVEAT = "__getitems__ with several indices at once (scan the DataLoader)."
_DEEPEST = 20  # of datasets inside datasets


def fetches_only_batches(dataset: Any) -> bool:
    """Such a dataset inherits torch's `__getitem__`, which raises."""
    single = type(dataset).__getitem__
    inherited = getattr(single, "__qualname__", "") == "Dataset.__getitem__"
    is_torchs = getattr(single, "__module__", "").startswith("torch.")
    return inherited and is_torchs and hasattr(dataset, "__getitems__")


class OneAtATime:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: int) -> Any:
        batch = self._dataset.__getitems__([index])
        return batch[0] if isinstance(batch, list) and len(batch) == 1 else batch


def has_a_second_way(dataset: Any) -> bool:
    """Whether `__getitems__` may do other than `__getitem__`. A library's own two agree."""
    for _ in range(_DEEPEST):
        if _batch_method(dataset) is None:
            return False
        if is_user_class(type(dataset)):
            return True
        dataset = attributes_of(dataset).get("dataset")
    return False


def disagreement(dataset: Any, single: Layout, batched: Layout) -> Failure | None:
    """How a sample from `__getitems__` differs in form from that of `__getitem__`."""
    if single == batched:
        return None
    ours, theirs = _forms(single), _forms(batched)
    differing = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    if not differing:
        return None
    name, aspect = key = differing[0]
    subject = "the sample" if name == ROOT else name
    one, many = (_describe(aspect, forms[key]) for forms in (ours, theirs))
    message = f"{subject} {one} from __getitem__, but {many} from __getitems__"
    hint = "A DataLoader calls __getitems__. Give your class one that does what __getitem__ does."
    # Where one class has both, they may differ on purpose, with a collate function to match.
    severity: Any = None if _bypasses_getitem(dataset) else "warning"
    return Failure("schema-drift", message, kind="__getitems__", severity=severity, hint=hint)


def bypass(dataset: Any) -> Failure | None:
    """A wrapper's `__getattr__` hands out the inner `__getitems__`, so its own code never runs."""
    owner = getattr(_batch_method(dataset), "__self__", dataset)
    if owner is dataset:
        return None
    message = (
        f"a DataLoader would call {type(owner).__name__}.__getitems__, which __getattr__ forwards, "
        f"and never {type(dataset).__name__}.__getitem__; the two give different values"
    )
    hint = "Define __getitems__ in the wrapper, or keep __getattr__ from forwarding it."
    return Failure("schema-drift", message, kind="__getitems__", severity="warning", hint=hint)


def _batch_method(dataset: Any) -> Any:
    with contextlib.suppress(Exception):  # a `__getattr__` may raise anything
        return method if callable(method := dataset.__getitems__) else None
    return None


def _bypasses_getitem(dataset: Any) -> bool:
    """Whether `__getitem__` was overridden above the place that `__getitems__` comes from."""
    for base in type(dataset).__mro__:
        if "__getitems__" in vars(base):
            return False
        if "__getitem__" in vars(base):
            return True
    return False


def _forms(layout: Layout) -> dict[tuple[str, str], list[str]]:
    schema = Schema()
    LayoutRecorder(schema, IndexSet([0]), stacks=False).record(layout)
    return {
        (name, aspect): sorted(field.forms[aspect])
        for name, field in schema.fields.items()
        for aspect in (KIND, KEYS, DTYPE)
        if aspect in field.forms
    }


def _describe(aspect: str, forms: list[str]) -> str:
    form = forms[0]
    if aspect == KEYS and form.startswith("["):
        return f"has the keys {', '.join(json.loads(form)[:10])}"
    return {KIND: f"is {form}", KEYS: f"has {form}", DTYPE: f"has dtype {form}"}[aspect]
