"""The samples that the `skip=` of the user's own wrappers keeps from a scan."""

from __future__ import annotations

import sys

from errdiag._core.ranges import IndexSet

# Not imported: it is there only if the user's code has made a wrapper.
_MODULE = "errdiag._wrappers.skipping"


def just_withheld() -> IndexSet:
    """What this process's wrappers have withheld since the last call, each by its own numbers."""
    skipping = sys.modules.get(_MODULE)
    return skipping.skipped_in_scan() if skipping else IndexSet()


def ever_withheld() -> IndexSet:
    """All that they would withhold, here or in the workers of a DataLoader."""
    skipping = sys.modules.get(_MODULE)
    return skipping.SKIPS_IN_SCAN if skipping else IndexSet()
