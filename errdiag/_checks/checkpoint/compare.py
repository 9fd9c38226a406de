"""--against: the names, shapes and dtypes of two checkpoints' tensors."""

from __future__ import annotations

from collections.abc import Iterator

from errdiag._checks.checkpoint.faults import Fault
from errdiag._checks.checkpoint.inspection import Inspection
from errdiag._checks.checkpoint.tensors import Tensor, show
from errdiag._core.failure import Severity
from errdiag._core.text import counted

_PREFIX_HINT = "The names match but for the prefix {!r}: add or strip it as you load."

Part = dict[str, Tensor]


def differences(ours: Inspection, theirs: Inspection) -> Iterator[Fault]:
    """Pairs parts by their place, or else by the names that they share, and compares each pair."""
    mine, others = _parts(ours), _parts(theirs)
    other = theirs.root.path
    pairs = [(mine.pop(label), others.pop(label)) for label in sorted(mine.keys() & others.keys())]
    while mine and others:
        label, match = max(
            ((label, match) for label in mine for match in others),
            key=lambda pair: len(mine[pair[0]].keys() & others[pair[1]].keys()),
        )
        if pairs and not mine[label].keys() & others[match].keys():
            break
        pairs.append((mine.pop(label), others.pop(match)))
    for pair in pairs:
        yield from _compare_part(*pair, other)
    # Weights may be compared with a training checkpoint, which has an optimizer too.
    severity: Severity = "warning" if pairs else "error"
    for label, part in mine.items():
        text = f"has {counted(len(part), 'tensor')} in {label or 'it'}"
        text += f", and {other} has no such part"
        yield Fault("tensors-differ", ours.root.path, text, severity=severity)
    for label, part in others.items():
        text = f"has no part like {label or other}, which has {counted(len(part), 'tensor')}"
        yield Fault("tensors-differ", ours.root.path, text, severity=severity)


def _parts(inspection: Inspection) -> dict[str, Part]:
    parts: dict[str, Part] = {}
    for tensor in inspection.tensors:
        parts.setdefault(inspection.relative(tensor.part), {})[tensor.name] = tensor
    return parts


def _compare_part(mine: Part, theirs: Part, other: str) -> Iterator[Fault]:
    path = next(iter(mine.values())).part
    hint = _prefix_hint(mine, theirs)
    for name, tensor in mine.items():
        match = theirs.get(name)
        if match is None:
            yield Fault("tensors-differ", path, f"has {name}, which {other} lacks", name, hint=hint)
        elif match.shape != tensor.shape:
            text = f"has {name} as {show(tensor.shape)}, and {other} as {show(match.shape)}"
            yield Fault("tensors-differ", path, text, name)
        elif match.dtype != tensor.dtype:
            text = f"has {name} as {tensor.dtype}, and {other} as {match.dtype}"
            yield Fault("dtypes-differ", path, text, name)
    for name in theirs:
        if name not in mine:
            yield Fault("tensors-differ", path, f"lacks {name}, which {other} has", name, hint=hint)


def _prefix_hint(mine: Part, theirs: Part) -> str | None:
    """Names the prefix, such as DDP's `module.`, that is all the difference between the names."""
    if mine.keys() & theirs.keys():
        return None
    for longer, shorter in ((mine, theirs), (theirs, mine)):
        probe = max(shorter, key=len)
        for prefix in (name.removesuffix(probe) for name in longer if name.endswith(probe)):
            if all(prefix + name in longer for name in shorter):
                return _PREFIX_HINT.format(prefix)
    return None
