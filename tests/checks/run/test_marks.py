"""A batch is known by its values, whatever holds them."""

import random

import numpy as np
import pytest
import torch

from errdiag._checks.run.inside.marks import arrays_in, mark_of


def random_view(rng, array):
    cuts = [slice(rng.choice([0, 0, 1]), None, rng.choice([1, 1, 1, 2])) for _ in array.shape]
    view = array[(*cuts, ...)]
    return view.T if rng.random() < 0.2 else view


@pytest.mark.parametrize("seed", range(4))
def test_any_view_has_one_mark_in_both_libraries_and_another_once_it_changes(seed):
    rng = random.Random(seed)
    for _ in range(200):
        shape = [rng.choice([1, 2, 3, 8, 33]) for _ in range(rng.randrange(4))]
        view = random_view(rng, np.arange(np.prod(shape, dtype=int)).reshape(shape))
        before = mark_of(view)
        assert before == mark_of(torch.from_numpy(view))
        assert before[0] == view.shape
        view += 1
        assert (mark_of(view) != before) == bool(view.size)


def test_a_mark_outlasts_a_change_of_width_or_shape_and_equals_itself_with_nan():
    tokens = torch.arange(8 * 32).reshape(8, 32)
    assert mark_of(tokens) == mark_of(tokens.int()) == mark_of(tokens.numpy().astype("uint16"))
    assert mark_of(tokens)[1] == mark_of(tokens.reshape(2, 4, 32))[1]
    assert mark_of(torch.full((4,), torch.nan)) == mark_of(np.full(4, np.nan, "float32"))


@pytest.mark.filterwarnings("ignore")
def test_what_has_no_plain_numbers_has_no_mark():
    nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])
    sparse = [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()]
    for array in (nested, *sparse, torch.ones(3, device="meta"), np.array(["a"])):
        assert mark_of(array) is None


def test_the_first_arrays_of_a_nested_batch_are_found():
    arrays = [np.full(1, number) for number in range(12)]
    batch = {"text": ["a", "b"], "pair": (arrays[0], {"x": arrays[1]}), "rest": arrays[2:]}
    assert [int(array[0]) for array in arrays_in(batch)] == [0, *range(2, 9)]
    assert arrays_in([torch.ones(1, device="meta")], on_the_host=True) == []
