"""Which of a file's values may be its dataset, where the user has named none.

Much has a length or can be iterated: an optimizer, a random key, weights, a schedule. To scan one
of those would pass a file whose data was never read. So a guess needs a sign that it is data.
"""

from __future__ import annotations

import array
import enum
import inspect
import io
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from itertools import islice
from numbers import Number
from types import GeneratorType, ModuleType
from typing import Any

from errdiag._diagnose.stacks import is_user_file
from errdiag._values.arrays import library_of
from errdiag._values.classes import has_base, has_dataset_methods, is_user_class

_NEVER_DATASETS = (str, bytes, bytearray, Mapping, Set, io.IOBase, ModuleType, type, BaseException)
# Models, transforms and samplers have a dataset's methods too.
_LOOKALIKES = frozenset({"Module", "Sampler", "Flag", "Compose", "BaseCompose", "BaseModel"})
_PLAIN_CONTAINERS = (list, tuple, range, array.array, deque)
_DATA_CLASS = re.compile(r"Dataset|Loader|DataPipe|DataSource|Stream|Reader|Corpus")
_DATA_NAME = re.compile(
    r"(^|_)(data|dataset|ds|(train|val|test|eval)(_?set)?|samples|examples|records|rows|items"
    r"|batches|corpus|stream|loader|dataloader)_?\d*$",
    re.I,
)
_FEWEST_ROWS = 8  # a shorter list of records is as likely a table of settings
_MOST_LAYERS = 256  # a shorter list of arrays is as likely a model's weights
_MOST_SPLITS = 8
_LOOKED_AT = 16


class Likelihood(enum.IntEnum):
    NONE = 0  # it cannot be a dataset
    DOUBTFUL = 1  # it could be, and is never taken unless it is named
    PLAIN = 2  # a list or array of samples, which may yet be only a dataset's index
    PROPER = 3


def evidence_for(name: str, value: object) -> Likelihood:
    if not _is_dataset(value) or holds_code(value) or _is_training_state(value):
        return Likelihood.NONE
    is_named_so = bool(_DATA_NAME.search(name))
    if _is_plain(value):
        if hasattr(value, "_fields"):  # a named tuple is one record
            return Likelihood.NONE
        return Likelihood.PLAIN if is_named_so or _holds_records(value) else Likelihood.DOUBTFUL
    return Likelihood.PROPER if is_named_so or _is_made_for_data(value) else Likelihood.DOUBTFUL


def is_dataset_class(cls: type) -> bool:
    is_model = any(base.__name__ == "Module" for base in cls.__mro__)
    unfit = is_model or issubclass(cls, (*_NEVER_DATASETS, tuple)) or inspect.isabstract(cls)
    return has_dataset_methods(cls) and not unfit and (_says_data(cls) or not _has_other_job(cls))


def holds_code(value: object) -> bool:
    """Whether it is a list of functions or layers, as an optax optimizer is."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(callable(v) and not has_dataset_methods(type(v)) for v in value[:_LOOKED_AT])


def holds_datasets(value: object) -> bool:
    """Whether it is `(train, val)` or the like, which would pass as a dataset of two samples."""
    if not isinstance(value, list | tuple) or not 0 < len(value) <= _MOST_SPLITS:
        return False
    if any(re.search("Dataset|DataLoader|DataPipe", type(item).__name__) for item in value):
        return True
    return all(
        _is_dataset(item)
        and not has_base(item, "torch_geometric")
        and (not _is_plain(item) or (type(value) is tuple and not isinstance(item, tuple)))
        for item in value
    )


def _is_dataset(value: object) -> bool:
    cls = type(value)
    if issubclass(cls, _NEVER_DATASETS) or not has_dataset_methods(cls):
        return False
    is_lookalike = any(base.__name__ in _LOOKALIKES for base in cls.__mro__)
    return not (is_lookalike or cls.__module__ in ("typing", "types", "_csv", "csv"))


def _is_training_state(value: Any) -> bool:
    """Random keys, which `train, test = split(key)` names like data, or an optimizer's state."""
    if library_of(value) == "jax":
        dtype = str(value.dtype)
        return dtype.startswith("key<") or (dtype == "uint32" and value.shape == (2,))
    return type(value) is tuple and any(has_base(part, "optax") for part in value[:_LOOKED_AT])


def _is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN_CONTAINERS) or hasattr(type(value), "__array__")


def _is_made_for_data(value: object) -> bool:
    cls = type(value)
    if isinstance(value, GeneratorType):  # the user's own, and not `model.parameters()`
        return is_user_file(value.gi_code.co_filename)
    if isinstance(value, map | filter | zip) or cls.__name__ in ("chain", "islice", "starmap"):
        return True
    return _says_data(cls) or (is_user_class(cls) and not _has_other_job(cls))


def _says_data(cls: type) -> bool:
    return any(_DATA_CLASS.search(base.__name__) for base in cls.__mro__)


def _has_other_job(cls: type) -> bool:
    """A model, a transform or a schedule is there to be called."""
    return any("__call__" in vars(base) for base in cls.__mro__)


def _holds_records(value: Any) -> bool:
    """Numbers, names and the rows of an array are what settings and weights are made of too."""
    if not isinstance(value, list | tuple | deque) or len(value) < _FEWEST_ROWS:
        return False
    items = list(islice(value, _LOOKED_AT))
    if all(isinstance(item, str | bytes | Number | None) or library_of(item) for item in items):
        return False
    parts = list(islice(_parts(items), 1000))
    if any(has_base(part, "torch", "Parameter") for part in parts):
        return False
    # Layers are arrays and nothing else, where a sample has a label, a name or an integer in it.
    may_be_weights = all("float" in str(getattr(part, "dtype", "")) for part in parts)
    return len(value) > _MOST_LAYERS or not may_be_weights


def _parts(value: Any, depth: int = 0) -> Iterator[object]:
    if isinstance(value, Mapping | list | tuple) and depth < 8:
        for member in islice(value.values() if isinstance(value, Mapping) else value, _LOOKED_AT):
            yield from _parts(member, depth + 1)
    else:
        yield value
