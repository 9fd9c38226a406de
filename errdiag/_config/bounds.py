"""The range check that every section of the config shares."""

from __future__ import annotations

import math

from errdiag.errors import ConfigError


def require_at_least(section: object, *, whole: bool = True, **minimums: float) -> None:
    """Refuse a field of `section` that is set, and is no number of at least its minimum."""
    for name, minimum in minimums.items():
        value = getattr(section, name)
        if value is None and getattr(type(section), name, 0) is None:
            continue
        is_number = hasattr(value, "__index__" if whole else "__float__")
        if isinstance(value, bool) or not is_number or not minimum <= value < math.inf:
            wanted = f"{'a whole number' if whole else 'a number'} of at least {minimum:g}"
            raise ConfigError(f"{name} cannot be {value!r}", hint=f"Set it to {wanted}.")
