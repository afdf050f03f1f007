"""Joint proximal steps and conjugates, against CVXPY and finite differences."""

import chex
import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from adagrad_jax.geometry import Regulariser
from adagrad_jax.penalties import L1, ElasticNet, GroupLasso
from adagrad_jax.sets import Box, CappedSimplex, ConvexSet, Hyperplane, L1Ball, L2Ball, Simplex

SHAPE = ROWS, WIDTH = 4, 5
_rng = np.random.default_rng(0)
CAPS, CENTER = _rng.uniform(0.3, 0.8, SHAPE), _rng.normal(size=SHAPE)
WEIGHTS = np.array([0.0, 0.3, 0.5, 0.9, 1.4])
TOTALS, LABELS, STRENGTHS = np.array([0.5, 1.0, 1.5, 0.8]), [0, 1, 0, 2, 0], np.array([2.0, 0, 0.9])


def spread(value):
    return np.broadcast_to(value, SHAPE)


def lasso(x, l2=0.0):
    return cp.sum(cp.multiply(spread(WEIGHTS), cp.abs(x)) + cp.multiply(spread(l2), x**2) / 2)


def groups(x):
    columns = (np.flatnonzero(np.equal(LABELS, label)) for label in range(3))
    return sum(
        k * cp.sum(cp.norm(x[:, c], axis=1)) for k, c in zip(STRENGTHS, columns, strict=True)
    )


# Each case is the regulariser, and its penalty and constraints for CVXPY.
CASES = {
    "caps": (
        Regulariser(CappedSimplex(3.0, CAPS)),
        lambda x: (0, [x >= 0, x <= CAPS, cp.sum(x) == 3]),
    ),
    "capped rows with a net": (
        Regulariser(CappedSimplex(TOTALS, CAPS, axis=-1), ElasticNet(WEIGHTS, 0.4)),
        lambda x: (lasso(x, 0.4), [x >= 0, x <= CAPS, cp.sum(x, axis=1) == TOTALS]),
    ),
    "simplex with L1": (
        Regulariser(Simplex(3.0), L1(WEIGHTS)),
        lambda x: (lasso(x), [x >= 0, cp.sum(x) == 3]),
    ),
    "centred L2 balls": (
        Regulariser(L2Ball(TOTALS, center=CENTER, axis=-1)),
        lambda x: (0, [cp.norm(x - CENTER, axis=1) <= TOTALS]),
    ),
    "centred L1 ball": (
        Regulariser(L1Ball(2.0, center=CENTER)),
        lambda x: (0, [cp.sum(cp.abs(x - CENTER)) <= 2]),
    ),
    "L2 ball with a net": (
        Regulariser(L2Ball(1.5), ElasticNet(WEIGHTS, WEIGHTS[::-1])),
        lambda x: (lasso(x, WEIGHTS[::-1]), [cp.norm(x, "fro") <= 1.5]),
    ),
    "L1 balls with L1": (
        Regulariser(L1Ball(TOTALS, axis=1), L1(WEIGHTS)),
        lambda x: (lasso(x), [cp.sum(cp.abs(x), axis=1) <= TOTALS]),
    ),
    "box with L1": (
        Regulariser(Box(-CAPS[0], CAPS - 0.4), L1(WEIGHTS)),
        lambda x: (lasso(x), [x >= -spread(CAPS[0]), x <= CAPS - 0.4]),
    ),
    "net": (Regulariser(None, ElasticNet(WEIGHTS, CAPS)), lambda x: (lasso(x, CAPS), [])),
    "planes": (
        Regulariser(Hyperplane(WEIGHTS, TOTALS, axis=-1)),
        lambda x: (0, [x @ WEIGHTS == TOTALS]),
    ),
    "unequal groups": (
        Regulariser(None, GroupLasso(STRENGTHS, groups=LABELS)),
        lambda x: (groups(x), []),
    ),
    "weighted rows": (
        Regulariser(None, GroupLasso(4 * TOTALS)),
        lambda x: (4 * TOTALS @ cp.norm(x, axis=1), []),
    ),
}
UNBOUNDED = ["planes", "unequal groups", "weighted rows"]
BY_ROWS = ["capped rows with a net", "centred L2 balls", "box with L1", "net", *UNBOUNDED]


def draw(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=SHAPE), 10 ** rng.uniform(-1, 1, SHAPE)


def solve(name, model, step_size=1.0):
    x = cp.Variable(SHAPE)
    penalty, rules = CASES[name][1](x)
    problem = cp.Problem(cp.Minimize(model(x) + step_size * penalty), rules)
    problem.solve(cp.SCS, eps=1e-10)
    return x.value, problem.value, getattr(penalty, "value", 0)


@pytest.mark.parametrize("name", CASES)
def test_the_step_matches_cvxpy_in_strict_float32(name):
    regulariser = CASES[name][0]
    for y, b in map(draw, range(3)):
        exact, _, penalty = solve(
            name, lambda x, y=y, b=b: cp.sum(cp.multiply(b, (x - y) ** 2)) / 2, 0.7
        )
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            regulariser.check(y)
            x = regulariser.prox(y, b, 0.7)
            assert regulariser.contains(x)
            assert regulariser.contains(y) != regulariser.has_sets
            assert regulariser.value(x) == pytest.approx(penalty, rel=1e-4)
        np.testing.assert_allclose(x, exact, atol=2e-5)
        np.testing.assert_array_equal(x == 0, np.abs(exact) < 1e-7)


@pytest.mark.parametrize("name", [name for name in CASES if name not in UNBOUNDED])
def test_the_conjugate_matches_cvxpy(name):
    for d, _ in map(draw, range(3)):
        _, least, _ = solve(name, lambda x, d=d: -cp.sum(cp.multiply(d, x)))
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            assert CASES[name][0].conjugate(d) == pytest.approx(-least, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize(
    ("regulariser", "within", "beyond"),
    [
        (Regulariser(None, L1([1.0, 0.0])), [-1.0, 0.0], [0.0, 1e-9]),
        (Regulariser(None, GroupLasso([5.0], groups=[0, 0])), [2.9, 4.0], [3.1, 4.0]),
        (Regulariser(Box(0.0, None), L1(1.0)), [-9.0, 1.0], [0.0, 1.5]),
        (Regulariser(Hyperplane([1.0, 0.0], 0.0)), [7.0, 0.0], [7.0, 1e-9]),
        (Regulariser(), [0.0, 0.0], [0.0, 1e-9]),
    ],
)
def test_a_conjugate_is_infinite_just_outside_its_domain(regulariser, within, beyond):
    assert regulariser.conjugate(jnp.array(within)) == 0
    assert regulariser.conjugate(jnp.array(beyond)) == np.inf


@pytest.mark.parametrize(
    "name",
    [
        "capped rows with a net",
        "centred L2 balls",
        "centred L1 ball",
        "L2 ball with a net",
        "unequal groups",
    ],
)
def test_derivatives_in_every_number_match_finite_differences(name, x64):
    leaves, structure = jax.tree.flatten((CASES[name][0], *draw(0), 0.7))
    moved = [i for i, leaf in enumerate(leaves) if np.result_type(leaf).kind == "f"]
    rng = np.random.default_rng(1)
    # Relative changes keep a strength of 0 at 0, the edge of its domain.
    changes = [leaves[i] * rng.normal(size=np.shape(leaves[i])) for i in moved]

    @jax.jit
    @jax.value_and_grad
    def along(t):
        given = dict(enumerate(leaves)) | {
            i: leaves[i] + t[k] * changes[k] for k, i in enumerate(moved)
        }
        return jnp.sum(CENTER * Regulariser.prox(*structure.unflatten(given.values())))

    differences = [(along(h)[0] - along(-h)[0]) / 2e-6 for h in 1e-6 * np.eye(len(moved))]
    np.testing.assert_allclose(along(np.zeros(len(moved)))[1], differences, atol=1e-7)


@pytest.mark.parametrize("penalty", [L1([0.0, 1.0]), GroupLasso([0.0, 1.0], groups=[0, 1])])
def test_a_free_entry_has_derivative_one_at_zero(penalty):
    chex.assert_trees_all_equal(
        jax.jacobian(penalty.prox)(jnp.zeros(2)), jnp.diag(jnp.array([1.0, 0]))
    )


@pytest.mark.parametrize("name", BY_ROWS)
def test_some_rows_step_as_they_do_in_the_whole(name):
    (y, b), ids = draw(0), np.array([2, 0, 3, ROWS])
    regulariser, taken = CASES[name][0], np.minimum(ids, ROWS - 1)
    rows = regulariser.at_rows({(): (ids, SHAPE)})
    expected = regulariser.prox(y, b, 0.7)[taken]
    np.testing.assert_allclose(rows.prox(y[taken], b[taken], 0.7), expected, atol=1e-6)


def test_leaves_that_share_a_bound_each_get_their_own_rows_and_steps():
    regulariser = Regulariser(Box(0.0, np.arange(3.0)[:, None]), {"a": L1(1.0)})
    rows = regulariser.at_rows(
        {("a",): (np.array([2, 2]), (3, 1)), ("b",): (np.array([1]), (3, 1))}
    )
    point = {"a": jnp.full((2, 1), 2.5), "b": jnp.full((1, 1), 9.0), "c": jnp.full((3, 1), 9.0)}
    x = rows.prox(point, None, {"a": jnp.array([[0.0], [2.0]]), "b": 1.0, "c": 1.0})
    assert {k: v.ravel().tolist() for k, v in x.items()} == {
        "a": [2, 0.5],
        "b": [1],
        "c": [0, 1, 2],
    }


def test_a_ball_over_a_tree_combines_with_a_penalty_on_one_leaf():
    regulariser = Regulariser(L2Ball(1.0), {"w": L1(1.0)})
    point = {"b": jnp.array(4.0), "none": None, "step": jnp.int32(7), "w": jnp.array([4.0, -0.5])}
    expected = point | {"b": jnp.array(0.8), "w": jnp.array([0.6, 0.0])}
    chex.assert_trees_all_close(regulariser.prox(point), expected)
    assert regulariser.conjugate(point) == pytest.approx(5)


def test_a_strong_penalty_changes_nothing_on_a_simplex():
    y, b = jnp.array([0.7, 0.4, -1.0]), jnp.full(3, 1e-10)
    x = Regulariser(Simplex(), L1(1e3)).prox(y, b)
    np.testing.assert_allclose(x, [0.65, 0.35, 0], rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
def test_a_group_shrinks_alike_at_any_scale(scale):
    y, penalty = scale * jnp.array([3.0, 4.0]), GroupLasso(2.5 * scale)
    np.testing.assert_allclose(penalty.prox(y), y / 2, rtol=1e-6)
    assert GroupLasso(1.0).value(y) == pytest.approx(5 * scale, rel=1e-6, abs=0)


def test_joined_steps_each_cover_only_the_leaves_that_they_see():
    point = {"a": jnp.zeros(2), "b": jnp.zeros(2), "c": jnp.full(2, 3.0)}
    simplex = (Regulariser(Simplex()), [("a",), ("b",)])
    joined = Regulariser.join([simplex, (Regulariser(None, L1(1.0)), [("c",)]), simplex])
    quarter = jnp.full(2, 0.25)
    chex.assert_trees_all_close(
        joined.prox(point), {"a": quarter, "b": quarter, "c": jnp.full(2, 2.0)}
    )
    assert joined.value(jax.tree.map(jnp.ones_like, point)) == 2
    assert not joined.contains(point)


class Ray(ConvexSet):
    least = 0.0

    def project_vector(self, y, metric):
        return jnp.maximum(y, self.least)


def test_a_users_set_is_read_afresh_and_has_an_infinite_conjugate():
    ray = Ray()
    regulariser = Regulariser(ray)
    for ray.least in (1.0, 2.0):
        assert regulariser.prox(jnp.zeros(1)) == ray.least
    assert regulariser.conjugate(jnp.ones(1)) == np.inf


class OtherValue(L1):
    def value_leaf(self, x):
        return 2 * super().value_leaf(x)


TREE = {"a": jnp.ones(2), "b": jnp.ones(2)}
BALL, LASSO = Regulariser(L2Ball()), Regulariser(None, L1(1.0))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Regulariser(Hyperplane(1.0, 0.0), L1(1.0)), "no exact joint step"),
        (lambda: Regulariser({"w": L2Ball(center=1.0)}, L1(1.0)), "no exact joint step"),
        (lambda: Regulariser(Box(0.0, 1.0), {"w": GroupLasso(1.0)}), "no exact joint step"),
        (lambda: Regulariser(None, OtherValue(1.0)), "both `value_leaf` and `prox_leaf`"),
        (lambda: Regulariser({"a": Simplex()}).check(TREE | {"a": ()}), "optax.partition"),
        (lambda: Regulariser(CappedSimplex(1.0, 0.2)).check(TREE), "empty"),
        (lambda: Regulariser(None, L1(np.ones(3))).check(TREE), r"broadcast to params\['a'\]"),
        (lambda: Regulariser(None, GroupLasso(1.0, groups=[0, 0, 1])).check(TREE), "`groups`"),
        (lambda: BALL.check_frozen(TREE | {"b": None}, TREE), "has no gradient"),
        (lambda: BALL.at_rows({(): (np.zeros(1, int), SHAPE)}), "ties the rows"),
        (lambda: Regulariser.join([(Regulariser({"a": Simplex()}), [("b",)])]), "optax.partition"),
        (lambda: Regulariser.join([(BALL, [()]), (Regulariser(Simplex()), [()])]), "Two steps"),
        (lambda: Regulariser.join([(LASSO, [()]), (LASSO, [()])]), "Two steps"),
        (lambda: L1([1.0, -1.0]), "at least 0"),
        (lambda: L1({"w": 1.0}), "tree of sets or penalties"),
        (lambda: GroupLasso([1.0, 2.0, 3.0], groups=[0, 1]), "each of the 2 labels"),
        (lambda: GroupLasso(1.0, groups=[0, -1]), "integer label"),
    ],
)
def test_what_does_not_fit_is_refused(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
