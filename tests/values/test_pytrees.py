"""A pytree's names are reused only while a walk would give the same."""

import pytest

from errdiag._values.objects import leaves_of
from errdiag._values.pytrees import PytreeNames

jnp = pytest.importorskip("jax.numpy")


def tree(**changes):
    return {"w": jnp.ones(2), "moments": (jnp.zeros(2), jnp.zeros(3)), "b": jnp.ones(1)} | changes


def learned(value):
    names = PytreeNames()
    names.learn(value, leaves_of(value, "state"))
    return names


def test_a_like_tree_has_the_leaves_of_a_walk():
    later = tree()
    named = [(path, id(value)) for path, value in learned(tree()).leaves_of(later)]
    assert named == [(path, id(value)) for path, value in leaves_of(later, "state")]


def test_another_tree_is_walked():
    shared = jnp.ones(2)
    for changes in ({"new": shared}, {"b": 1.0}, {"b": None}, {"w": shared, "b": shared}):
        assert learned(tree()).leaves_of(tree(**changes)) is None


def test_so_is_one_with_something_that_jax_does_not_look_into():
    class Holder:
        weight = None

    value = tree(holder=Holder())
    assert learned(value).leaves_of(value) is None
