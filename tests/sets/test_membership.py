"""What a set contains, when it is empty, and what a subclass changes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adagrad_jax import sets

N = 12
_rng = np.random.default_rng(0)
NORMAL, MATRIX = _rng.normal(size=N), _rng.normal(size=(3, N))
OF_SIZE = {
    "l2": lambda size: sets.L2Ball(size),
    "l1": lambda size: sets.L1Ball(size),
    "simplex": lambda size: sets.Simplex(size),
    "capped": lambda size: sets.CappedSimplex(size, size / 4),
    "box": lambda size: sets.Box(-size, size),
    "hyperplane": lambda size: sets.Hyperplane(NORMAL, size),
    "affine": lambda size: sets.Affine(MATRIX, size),
}


@pytest.mark.parametrize("name", OF_SIZE)
def test_membership_is_right_at_every_scale(name):
    rng = np.random.default_rng(1)
    for size in (1e-6, 1.0, 1e9):
        the_set = OF_SIZE[name](size)
        for far in (3, 3, 1e3, 1e6):
            y, b = size * far * rng.normal(size=N), 10 ** rng.uniform(-2, 2, N)
            x = np.asarray(the_set.project(y, b), float)
            assert the_set.contains(x)
            outward = (y - x) * b / np.abs((y - x) * b).max()
            assert not the_set.contains(x + 1e-3 * np.abs(x).max() * outward)


@pytest.mark.parametrize(
    ("the_set", "point"),
    [
        (sets.NonNegative(), [1e9, -1e-6]),
        (sets.NonNegative(), [np.inf, 0.0]),
        (sets.Hyperplane([0.0, 1.0], 1e-6), [1e9, 2e-6]),
        (sets.Affine([[0.0, 1.0]], 1e-6), [1e9, 2e-6]),
        (sets.L2Ball(1.0, center=1e6), [1e6, 1e6 + 2]),
        (sets.Simplex(), [1.0] + 10_000 * [1e-6]),
    ],
)
def test_a_large_entry_hides_no_violation(the_set, point):
    assert not the_set.contains(jnp.array(point))


@pytest.mark.parametrize(
    "the_set", [sets.Hyperplane([0.3, 0.0], 0.0), sets.Affine([[0.3, 0.0]], 0.0)]
)
def test_an_entry_that_must_be_zero_ends_at_zero(the_set):
    for y, b in np.random.default_rng(2).uniform(0.1, 9, (20, 2, 2)):
        assert the_set.contains(the_set.project(y, b))


@pytest.mark.parametrize(
    "build",
    [
        lambda v: sets.CappedSimplex(1.0, 0.1 * v),
        lambda v: sets.CappedSimplex(1.0, jnp.array([-v, 1, 1, 1, 1])),
        lambda v: sets.Simplex(-v),
        lambda v: sets.L1Ball(-v),
        lambda v: sets.L2Ball(-v),
        lambda v: sets.Box(v, 0.0),
    ],
)
def test_a_set_that_traced_numbers_make_empty_holds_nothing(build):
    @jax.jit
    def attempt(v, y):
        return build(v).project(y), build(v).contains(y)

    for y in (0.0, 0.1, 0.2):
        x, inside = attempt(1.0, np.full(5, y))
        assert np.isnan(x).all()
        assert not inside


def test_caps_that_just_reach_the_total_leave_one_point():
    caps = np.full(100, 0.01, np.float32)
    x = sets.CappedSimplex(1.0, caps).project(jnp.arange(100.0))
    np.testing.assert_allclose(x, caps, atol=4 * np.finfo(np.float32).eps)  # the sum's rounding
    with pytest.raises(ValueError, match=r"caps sum to 1, less than the total of 1\.5"):
        sets.CappedSimplex([1.0, 1.5], caps, axis=-1).check(np.zeros((2, 100)))


def test_an_entry_may_have_no_cap_and_a_cap_of_zero():
    def project(cap):
        point = {"a": jnp.array([2.0, -2.0]), "b": jnp.zeros(1)}
        return sets.CappedSimplex(1.0, {"a": cap}).project(point)

    x, change = jax.jvp(project, (jnp.zeros(2),), (jnp.ones(2),))
    chex.assert_trees_all_close(x, {"a": jnp.zeros(2), "b": jnp.ones(1)})
    chex.assert_trees_all_close(change, {"a": jnp.array([1.0, 0.0]), "b": -jnp.ones(1)})


def test_unequal_caps_never_understate_a_diameter():
    # The farthest vertices are (0, 0, 1) and (0.2, 0.5, 0.3).
    l2, linf = sets.CappedSimplex(1.0, [0.2, 0.5, 1.0]).diameters(jnp.zeros(3))
    assert linf == pytest.approx(0.7)
    assert l2 == pytest.approx(0.78**0.5)


def test_values_along_an_axis_go_to_their_own_vectors():
    the_set = sets.CappedSimplex([1.0, 2.0], [0.25, 9.0], axis=0)
    with jax.numpy_rank_promotion("raise"):
        x = the_set.project(jnp.zeros((2, 2)), jnp.ones(2))
    np.testing.assert_allclose(x, [[0.25, 0.25], [0.75, 1.75]], rtol=1e-6)


class Shifted(sets.L2Ball):
    """A unit ball around a point, written as a subclass."""

    def __init__(self, shift):
        super().__init__()
        vars(self).update(shift=shift)

    def project_vector(self, y, metric):
        return self.shift + super().project_vector(y - self.shift, metric)


class Supported(Shifted):
    def support_vector(self, direction):
        return self.shift * direction.sum() + super().support_vector(direction)


class Zero(sets.Box):
    def project_vector(self, y, metric):
        return jnp.zeros_like(y)


def test_a_subclass_has_its_own_projection_and_inherits_no_support():
    origin = jnp.zeros(1)
    for shift in (3.0, 5.0):
        assert Shifted(shift).project(origin) == shift - 1
        assert Supported(shift).support(origin + 1) == shift + 1
        assert Shifted(shift).contains(origin + shift)
        assert not Shifted(shift).contains(origin)
    for method in (Shifted(1.0).support, Supported(1.0).diameters):
        with pytest.raises(NotImplementedError, match="does not define"):
            method(origin)
    assert Zero(1.0, 2.0).project(origin + 1) == 0
    assert Zero(1.0, 2.0).bounds(origin) == [(None, None)]


@pytest.mark.parametrize(
    "the_set",
    [
        sets.CappedSimplex(2.0, np.linspace(0.1, 0.9, 17)),
        sets.L1Ball(),
        sets.L2Ball(center={"c": 1}),
    ],
)
def test_joining_small_leaves_on_one_device_changes_nothing(the_set, monkeypatch):
    point = {"a": NORMAL[:6].reshape(2, 3), "b": NORMAL[6], "c": MATRIX[0, :10]}
    metric = {"a": np.array([1.0, 2.0, 3.0]), "b": 4.0, "c": np.arange(1.0, 11)}
    expected = the_set.project(point, metric)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr("adagrad_jax._vectors._SMALL_LEAF", 8)
    fresh = object.__new__(type("Fresh", (type(the_set),), {}))  # a subclass is traced afresh
    vars(fresh).update(vars(the_set))
    assert "f32[7] = concatenate" in str(jax.make_jaxpr(fresh.project)(point, metric))
    chex.assert_trees_all_close(jax.jit(fresh.project)(point, metric), expected, atol=1e-6)
