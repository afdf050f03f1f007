"""Projections, support functions and diameters, against CVXPY and against their definitions."""

import itertools

import chex
import cvxpy as cp
import hypothesis
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from adagrad_jax import sets
from adagrad_jax._precision import enable_x64

N = 12
_rng = np.random.default_rng(0)
NORMAL, MATRIX, OFFSET = _rng.normal(size=N), _rng.normal(size=(3, N)), _rng.normal(size=3)
LOWER = -_rng.uniform(size=N)

CASES = {
    "box": (sets.Box(LOWER, 0.5), lambda x: [x >= LOWER, x <= 0.5]),
    "nonnegative": (sets.NonNegative(), lambda x: [x >= 0]),
    "l2": (sets.L2Ball(1.5), lambda x: [cp.norm(x) <= 1.5]),
    "l1": (sets.L1Ball(2.0), lambda x: [cp.norm1(x) <= 2]),
    "simplex": (sets.Simplex(2.0), lambda x: [x >= 0, cp.sum(x) == 2]),
    "capped": (sets.CappedSimplex(2.0, 0.3), lambda x: [x >= 0, x <= 0.3, cp.sum(x) == 2]),
    "halfspace": (sets.Halfspace(NORMAL, -1.0), lambda x: [NORMAL @ x <= -1]),
    "hyperplane": (sets.Hyperplane(NORMAL, 1.0), lambda x: [NORMAL @ x == 1]),
    "affine": (sets.Affine(MATRIX, OFFSET), lambda x: [MATRIX @ x == OFFSET]),
}
BOUNDED = ["box", "l2", "l1", "simplex", "capped"]
every_set = pytest.mark.parametrize("name", CASES)


def solve(name, objective):
    x = cp.Variable(N)
    problem = cp.Problem(objective(x), CASES[name][1](x))
    problem.solve(solver=cp.CLARABEL)
    return x.value, problem.value


def violation(name, point):
    x = cp.Variable(N, value=np.asarray(point, float))
    return max(np.max(c.violation()) for c in CASES[name][1](x))


@every_set
@pytest.mark.parametrize("decades", [0, 2, 6])
def test_projection_matches_cvxpy(name, decades, x64):
    rng = np.random.default_rng(decades)
    for _ in range(4):
        y, b = 2 * rng.normal(size=N), 10 ** rng.permutation(np.linspace(-decades, decades, N))
        x = np.asarray(CASES[name][0].project(y, b))
        # Scaling by our own distance makes the solver's absolute tolerance a relative one.
        w = np.sqrt(b / max(np.sum(b * (x - y) ** 2), 1e-6))
        reference, distance = solve(
            name, lambda v, w=w, y=y: cp.Minimize(cp.norm(cp.multiply(w, v - y)))
        )
        assert violation(name, x) < 1e-11
        assert np.linalg.norm(w * (x - y)) == pytest.approx(distance, abs=1e-6)
        assert np.linalg.norm(w * (x - reference)) < 1e-3


@every_set
@pytest.mark.parametrize("decades", [0, 3, 6])
def test_float32_projection_matches_float64(name, decades):
    rng = np.random.default_rng(1)
    for _ in range(20):
        y = rng.normal(size=N).astype(np.float32)
        b = (10 ** rng.uniform(-decades, decades, N)).astype(np.float32)
        x = CASES[name][0].project(y, b)
        with enable_x64():
            exact = np.asarray(CASES[name][0].project(y.astype(float), b.astype(float)))
        assert x.dtype == jnp.float32
        np.testing.assert_allclose(x, exact, atol=3e-5 * max(1, np.abs(exact).max()))


points = hnp.arrays(float, N, elements=st.floats(-1e6, 1e6, allow_subnormal=False))
metrics = hnp.arrays(float, N, elements=st.floats(-6, 6)).map(lambda e: 10**e)


@every_set
@hypothesis.given(y=points, b=metrics, other=points)
def test_projection_is_feasible_idempotent_and_optimal(name, y, b, other):
    the_set = CASES[name][0]
    with enable_x64():
        x = np.asarray(the_set.project(y, b))
        again, z = np.asarray(the_set.project(x, b)), np.asarray(the_set.project(other))
    scale = max(1, np.abs(x).max())
    assert violation(name, x) < 1e-11 * scale
    np.testing.assert_allclose(again, x, atol=1e-10 * scale)
    # No direction towards another feasible point brings x closer to y.
    slack = 1e-9 * np.sum(b * (np.abs(y) + scale)) * (scale + np.abs(z).max())
    assert np.sum(b * (y - x) * (z - x)) <= slack


@every_set
def test_contains_tells_inside_from_outside(name):
    the_set, y = CASES[name][0], -5 * jnp.sign(jnp.asarray(-NORMAL))
    assert not the_set.contains(y)
    for dtype in (jnp.float32, jnp.bfloat16):
        assert the_set.contains(the_set.project(y.astype(dtype), jnp.arange(1.0, N + 1)))
    assert not the_set.contains(the_set.project(y).at[0].set(jnp.nan))


@every_set
def test_a_tree_is_one_vector(name):
    the_set = sets.Box(-0.2, 0.5) if name == "box" else CASES[name][0]
    y, b = jax.random.normal(jax.random.key(0), (N,)), jnp.arange(1.0, N + 1)

    def tree(v):
        return {"a": v[:8].reshape(2, 4), "b": (v[8], v[9:]), "c": None, "d": v[:0]}

    chex.assert_trees_all_close(
        the_set.project(tree(y), tree(b)), tree(the_set.project(y, b)), atol=1e-5
    )


@pytest.mark.parametrize(
    "build",
    [
        sets.Simplex,
        sets.L1Ball,
        sets.L2Ball,
        lambda axis: sets.CappedSimplex(1.0, 0.2, axis=axis),
        lambda axis: sets.Halfspace(NORMAL, -1.0, axis=axis),
        lambda axis: sets.Affine(MATRIX, OFFSET, axis=axis),
    ],
)
def test_axis_and_vmap_project_each_vector(build):
    y = jax.random.normal(jax.random.key(0), (3, N)) * jnp.array([[0.01], [1.0], [50.0]])
    b = jnp.exp(3 * jax.random.normal(jax.random.key(1), y.shape))
    whole = build(axis=None)
    expected = jnp.stack([whole.project(*row) for row in zip(y, b, strict=True)])
    close = {"atol": 1e-5, "rtol": 1e-4}
    chex.assert_trees_all_close(build(axis=-1).project(y, b), expected, **close)
    chex.assert_trees_all_close(build(axis=0).project(y.T, b.T), expected.T, **close)
    chex.assert_trees_all_close(jax.jit(jax.vmap(whole.project))(y, b), expected, **close)
    assert build(axis=-1).contains(expected)


@every_set
@pytest.mark.parametrize("scale", [0.05, 2.0])
def test_derivatives_match_finite_differences(name, scale, x64):
    rng = np.random.default_rng(2)
    y, b = scale * rng.normal(size=N), rng.uniform(0.5, 5, N)
    check_grads(CASES[name][0].project, (y, b), order=1, eps=1e-6)


@pytest.mark.parametrize(
    "build", [sets.Simplex, sets.L1Ball, sets.L2Ball, lambda t: sets.CappedSimplex(t, t / 5)]
)
def test_derivatives_in_the_size_of_the_set(build, x64):
    y, b = np.random.default_rng(3).normal(size=N), np.arange(1.0, N + 1)
    check_grads(lambda y, size: build(size).project(y, b), (y, jnp.array(1.5)), order=2, eps=1e-6)


@pytest.mark.parametrize(
    "the_set", [sets.L1Ball(), sets.L2Ball(), sets.L2Ball(np.inf), sets.L1Ball(np.inf)]
)
def test_the_derivative_at_the_centre_is_the_identity(the_set):
    chex.assert_trees_all_equal(jax.jacrev(the_set.project)(jnp.zeros(3)), jnp.eye(3))


@every_set
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_loops_end_on_any_input_and_nan_stays_visible(name, bad):
    the_set, ones = CASES[name][0], jnp.ones(N)
    x = the_set.project(ones.at[3].set(bad), ones)
    assert the_set.project(5 * ones, ones.at[3].set(bad)).shape == (N,)
    assert not jnp.isfinite(x).all() or (not np.isnan(bad) and the_set.contains(x))


@every_set
def test_nothing_is_sorted(name):
    assert "sort" not in jax.jit(CASES[name][0].project).lower(
        jnp.ones(N), jnp.ones(N)
    ).as_text().replace("indices_are_sorted", "")


@pytest.mark.parametrize("name", BOUNDED)
def test_support_matches_cvxpy(name, x64):
    for d in np.random.default_rng(4).normal(size=(3, N)).round(1):  # rounding makes ties
        _, value = solve(name, lambda x, d=d: cp.Maximize(d @ x))
        assert CASES[name][0].support(d) == pytest.approx(value, abs=1e-6)


def test_unbounded_sets_have_finite_support_only_along_their_normals():
    weights = np.array([1.0, -2.0, 0.5])
    assert CASES["hyperplane"][0].support(-2 * NORMAL) == pytest.approx(-2, rel=1e-5)
    assert CASES["halfspace"][0].support(2 * NORMAL) == pytest.approx(-2, rel=1e-5)
    assert CASES["affine"][0].support(weights @ MATRIX) == pytest.approx(weights @ OFFSET, rel=1e-4)
    assert sets.NonNegative().support(jnp.array([-1.0, 0.0])) == 0
    assert CASES["halfspace"][0].support(-NORMAL) == np.inf
    for name in CASES.keys() - BOUNDED:
        assert CASES[name][0].support(jnp.arange(1.0, N + 1)) == np.inf
        assert CASES[name][0].diameters(jnp.zeros(N)) == (np.inf, np.inf)


@pytest.mark.parametrize(
    ("the_set", "vertices"),
    [
        (sets.Box(-1.0, [0.0, 1.0, 2.0]), list(itertools.product([-1, 0], [-1, 1], [-1, 2]))),
        (sets.Simplex(2.0), 2 * np.eye(3)),
        (sets.Simplex(2.0), [[2.0]]),
        (sets.L1Ball(2.0), np.vstack([2 * np.eye(3), -2 * np.eye(3)])),
        (sets.L2Ball(2.0), [[2, 0], [-2, 0]]),
        (sets.CappedSimplex(2.5, 1.0), list(itertools.permutations([1, 1, 0.5, 0]))),
        (sets.CappedSimplex(2.5, 1.0), list(itertools.permutations([1, 1, 0.5]))),
    ],
)
def test_diameters_are_the_largest_distances_between_vertices(the_set, vertices):
    vertices = np.asarray(vertices, float)
    differences = vertices[:, None] - vertices[None]
    expected = np.linalg.norm(differences, axis=-1).max(), np.abs(differences).max()
    np.testing.assert_allclose(the_set.diameters(vertices[0]), expected, rtol=1e-6)


def test_a_product_constrains_parts_and_leaves_the_rest_free():
    product = sets.Product({"a": sets.Simplex(axis=-1), "b": {"c": sets.Box(0.0, 1.0), "d": None}})
    point = {"a": jnp.zeros((3, 2)), "b": {"c": jnp.array([2.0]), "d": jnp.array(5.0)}, "e": 7.0}
    x = product.project(point)
    chex.assert_trees_all_close(
        x, point | {"a": jnp.full((3, 2), 0.5), "b": {"c": jnp.ones(1), "d": 5.0}}
    )
    assert product.contains(x)
    assert not product.contains(point)
    assert product.diameters(point).l2 == np.inf
    bounded = {"a": jnp.ones((3, 2)), "b": {"c": jnp.array([2.0]), "d": None}}
    assert product.support(bounded) == 5
    np.testing.assert_allclose(product.diameters(bounded), (7**0.5, 1), rtol=1e-6)
    with pytest.raises(ValueError, match=r"params\['kernal'\], which does not exist"):
        sets.Product({"kernal": sets.Simplex()}).project({"kernel": jnp.ones(2)})


class Constant(sets.ConvexSet):
    def __init__(self, axis=None):
        self.axis = axis

    def project_vector(self, y, metric):
        return jnp.full_like(y, jnp.average(y, weights=metric))


def test_a_users_set_gets_trees_and_axes():
    x = Constant().project({"a": jnp.zeros(1), "b": jnp.array(4.0)}, {"a": 3.0, "b": 1.0})
    chex.assert_trees_all_close(x, {"a": jnp.ones(1), "b": jnp.array(1.0)})
    rows = jax.jit(Constant(axis=1).project)(jnp.array([[0.0, 2.0], [4.0, 6.0]]))
    chex.assert_trees_all_close(rows, jnp.array([[1.0, 1.0], [5.0, 5.0]]))
    assert Constant(axis=1).contains(rows)
    assert not Constant().contains(rows)


@pytest.mark.parametrize("the_set", [sets.Simplex(), sets.L1Ball(), sets.CappedSimplex(1.0, 0.5)])
@pytest.mark.parametrize(
    ("size", "value", "dtype"),
    [
        (1000, 12345.678, "float32"),
        (10**6, 100.0, "float32"),
        (1000, 1.0, "bfloat16"),
        (4, 1e30, "float32"),
    ],
)
def test_equal_entries_share_the_total_however_large(the_set, size, value, dtype):
    x = the_set.project(jnp.full(size, value, dtype))
    np.testing.assert_allclose(np.asarray(x, float), 1 / size, rtol=4 * float(jnp.finfo(dtype).eps))


def test_a_large_offset_does_not_blur_the_winner():
    chex.assert_trees_all_equal(
        sets.Simplex().project(jnp.array([1e8 + 8, 1e8 + 16])), jnp.array([0.0, 1.0])
    )


@pytest.mark.parametrize(
    ("radius", "point", "dtype", "expected"),
    [
        (1.0, [1e20, 1e20], "float32", [0.5**0.5, 0.5**0.5]),
        (1.0, [3e38, -3e38], "float32", [0.5**0.5, -(0.5**0.5)]),
        (2e38, [3e38, 3e38], "float32", [2**0.5 * 1e38, 2**0.5 * 1e38]),
        (1.0, [300, 400], "float16", [0.6, 0.8]),
        (1e-30, [3e-30, 4e-30], "float32", [6e-31, 8e-31]),
    ],
)
def test_l2_ball_at_extreme_scales(radius, point, dtype, expected):
    x = sets.L2Ball(radius).project(jnp.array(point, dtype))
    np.testing.assert_allclose(np.asarray(x, float), expected, rtol=2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("ball", [sets.L1Ball, sets.L2Ball])
@pytest.mark.parametrize("y", [[3.0, -4.0], [0.0, 0.0]])
def test_radius_zero_and_infinity(ball, y):
    y = jnp.array(y)
    chex.assert_trees_all_equal(ball(0.0).project(y), jnp.zeros(2))
    chex.assert_trees_all_equal(ball(np.inf).project(y), y)


def test_a_zero_weight_does_not_freeze_its_coordinate():
    y = jnp.array([0.25, 0.25])
    chex.assert_trees_all_close(
        sets.Simplex().project(y, jnp.array([1.0, 0.0])), jnp.array([0.25, 0.75])
    )
    chex.assert_trees_all_close(sets.Simplex().project(y, jnp.zeros(2)), jnp.array([0.5, 0.5]))


def test_many_equations_match_least_squares_whether_or_not_they_are_factored():
    rng = np.random.default_rng(5)
    matrix, y = rng.normal(size=(6, 60)), rng.normal(size=60)
    for b in (rng.uniform(1, 2, 60), np.r_[1e-9, np.ones(59)]):
        exact = y - np.linalg.lstsq(matrix / b**0.5, matrix @ y - 1)[0] / b**0.5
        np.testing.assert_allclose(sets.Affine(matrix, 1.0).project(y, b), exact, atol=2e-5)


def test_redundant_equations_are_harmless():
    rows_and_columns = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1]])
    x = sets.Affine(rows_and_columns, 1.0).project(jnp.zeros((2, 2)))
    chex.assert_trees_all_close(x, jnp.full((2, 2), 0.5), atol=1e-6)


def test_half_precision_rounds_into_a_box():
    x = sets.Box(0.7, 0.9).project(jnp.array([0.0, 1.0], jnp.bfloat16))
    assert 0.7 <= float(x[0]) < 0.705
    assert 0.895 < float(x[1]) <= 0.9


@every_set
def test_empty_and_integer_leaves_pass_through(name):
    assert CASES[name][0].project({}) == {}
    if name != "box":
        x = CASES[name][0].project({"a": jnp.ones(N), "empty": jnp.ones(0), "step": jnp.int32(-7)})
        assert (x["step"], x["step"].dtype, x["empty"].shape) == (-7, jnp.int32, (0,))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: sets.L2Ball(-1.0), "empty"),
        (lambda: sets.L1Ball(np.nan), "empty"),
        (lambda: sets.Simplex(-1.0), "empty"),
        (lambda: sets.Box(1.0, 0.0), "empty"),
        (lambda: sets.Box({"w": [0.0, 2.0]}, 1.0), "empty"),
        (lambda: sets.Box(np.inf, None), "empty"),
        (lambda: sets.CappedSimplex(3.0).project(jnp.ones(2)), "empty"),
        (lambda: sets.Affine([[1, 1], [2, 2]], [1, 3]), "empty"),
        (lambda: sets.Hyperplane(jnp.zeros(2), 1.0), "not all zero"),
        (lambda: sets.Hyperplane(jnp.ones(3), 1.0).project(jnp.ones(2)), "broadcast"),
        (lambda: sets.Affine(MATRIX, OFFSET).project(jnp.ones(2)), "columns"),
        (lambda: sets.Box(jnp.zeros((2, 2)), 1.0).project(jnp.ones(2)), "broadcast"),
        (lambda: sets.Simplex().project(jnp.ones(2), jnp.ones(3)), "broadcast"),
        (lambda: sets.Simplex(axis=1).project({"bias": jnp.ones(2)}), "bias"),
    ],
)
def test_bad_sets_are_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
