"""Samples and steps ask the same code what an array is and what it holds."""

import subprocess
import sys

import numpy as np
import pytest

from errdiag._values.arrays import as_numpy, is_lazy, is_reference, kind_of, library_of
from errdiag._values.non_finite import count_non_finite, count_on_host

VALUES = [1.0, np.nan, np.inf, -np.inf]


def count_in_a_sample(value):
    return count_on_host(as_numpy(value, library_of(value)))


def test_the_walk_of_a_sample_does_not_import_numpy():
    code = (
        "import sys, errdiag._checks.dataset.worker.examiner\n"
        "from errdiag._values.contents import find_non_finite\n"
        "assert len(list(find_non_finite({'x': [float('nan')]}, [], print))) == 1\n"
        "assert 'numpy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda torch, x: x.requires_grad_(),
        lambda torch, x: x.half(),
        lambda torch, x: x.bfloat16(),
        lambda torch, x: x.to(torch.float8_e5m2),
        lambda torch, x: x.cfloat().conj(),
        lambda torch, x: x.to_sparse(),
        lambda torch, x: x.reshape(2, 2).to_sparse_csr(),
        lambda torch, x: torch.nested.nested_tensor([x[:1], x[1:]]),
        lambda torch, x: torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
    ],
)
def test_a_tensor_has_the_same_count_in_a_sample_and_in_a_step(make):
    torch = pytest.importorskip("torch")
    tensor = make(torch, torch.tensor(VALUES))
    assert count_in_a_sample(tensor) == count_non_finite([tensor])[0] == (1, 2)


def test_a_tensor_without_values_is_not_read():
    torch = pytest.importorskip("torch")
    lazy = torch.nn.LazyLinear(2).weight
    freed = torch.ones(4, requires_grad=True)
    freed.untyped_storage().resize_(0)
    assert is_lazy(lazy)
    for tensor in (lazy, freed, torch.ones(4, device="meta")):
        assert kind_of(tensor) is None
        assert as_numpy(tensor, library_of(tensor)) is None


def test_jax_arrays_keys_and_tracers_are_told_apart():
    jax = pytest.importorskip("jax")
    array = jax.numpy.array(VALUES, "bfloat16")
    assert count_in_a_sample(array) == count_non_finite([array])[0] == (1, 2)
    assert kind_of(array) == kind_of(jax.random.key(0)) == "jax"
    traced = []
    jax.make_jaxpr(lambda x: traced.append(kind_of(x)))(array)
    assert traced == [None]


def test_a_jax_reference_in_a_sample_is_read():
    jax = pytest.importorskip("jax")
    if not hasattr(jax, "new_ref"):
        pytest.skip("this JAX has no references")
    reference = jax.new_ref(jax.numpy.array(VALUES))
    assert (is_reference(reference), kind_of(reference)) == (True, None)
    assert count_in_a_sample(reference) == (1, 2)
