"""Each check gives the library's float32 result on the default device, and NumPy's in float64."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
import scipy.sparse

import adagrad_jax as aj
from benchmarks.device import reference

RATE, STEPS, SIZE = 0.1, 45, 20_000
METHODS = {
    name: function
    for name in aj.__all__
    if inspect.isfunction(function := getattr(aj, name))
    and function.__module__.startswith("adagrad_jax.optimizers.")
}


class Check(NamedTuple):
    """`compare()` returns both results, which may differ by `limit` times NumPy's largest entry."""

    name: str
    compare: Callable
    limit: float

    def error(self):
        found, expected = (np.asarray(x, float) for x in self.compare())
        return abs(found - expected).max() / abs(expected).max()


def draw(seed, *shape):
    """Normal numbers that bfloat16 holds exactly, so that both sides start from the same."""
    return np.random.default_rng(seed).normal(size=shape).astype(jnp.bfloat16).astype(float)


def single(x):
    return jnp.asarray(x, jnp.float32)


def train(tx, x, inputs, gradient=lambda x, given: given):
    """The last iterate and state, with a step for each input."""

    def step(carry, given):
        updates, state = tx.update(gradient(carry[0], given), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda x, inputs: jax.lax.scan(step, (x, tx.init(x)), inputs)[0])(x, inputs)


def method(name, dtype="float32"):
    """The distance travelled, from a start small enough that its rounding does not hide it."""
    shape = (8, 16) if name == "full_matrix_adagrad" else (32, 48)
    x, grads = draw(0, *shape) / 64, draw(1, STEPS, *shape) * 2.0 ** (np.arange(shape[1]) % 4)
    found, _ = train(METHODS[name](RATE), jnp.asarray(x, dtype), jnp.asarray(grads, dtype))
    return np.asarray(found, float) - x, reference.METHODS[name](x, grads, RATE) - x


def optimizers():
    for name in METHODS:
        # A full matrix leaks rounding, about 1 / 4096 of a step, along directions not yet seen.
        limit = 1e-3 if name == "full_matrix_adagrad" else 1e-4
        yield Check(f"`{name}`", functools.partial(method, name), limit)
    for dtype, limit in (("bfloat16", 3e-2), ("float16", 4e-3)):
        yield Check(f"`adam` in {dtype}", functools.partial(method, "adam", dtype), limit)


def regularisers():
    """By name, a set or penalty, and its step in NumPy from a point and a metric."""
    rows, partial = draw(2, 8, SIZE), functools.partial
    sets, penalties, first = aj.sets, aj.penalties, single(rows[0])
    return {
        "Box": (sets.Box(-1.0, 0.5), lambda y, b: np.clip(y, -1, 0.5)),
        "NonNegative": (sets.NonNegative(), lambda y, b: np.maximum(y, 0)),
        "L2Ball": (sets.L2Ball(30.0), partial(reference.l2_ball, radius=30)),
        "L1Ball": (sets.L1Ball(300.0), partial(reference.l1_ball, radius=300)),
        "Simplex": (sets.Simplex(300.0), partial(reference.simplex, total=300)),
        "CappedSimplex": (
            sets.CappedSimplex(300.0, 0.5),
            partial(reference.simplex, total=300, cap=0.5),
        ),
        "Hyperplane": (
            sets.Hyperplane(first, 5e3),
            partial(reference.affine, matrix=rows[:1], offset=5e3),
        ),
        "Halfspace": (
            sets.Halfspace(first, -5e3),
            partial(reference.halfspace, normal=rows[0], offset=-5e3),
        ),
        "Affine": (
            sets.Affine(single(rows), 5e3),
            partial(reference.affine, matrix=rows, offset=5e3),
        ),
        "L1": (penalties.L1(0.5), lambda y, b: reference.soft(y, 0.5 / b)),
        "ElasticNet": (
            penalties.ElasticNet(0.5, 2.0),
            lambda y, b: reference.soft(b * y, 0.5) / (b + 2),
        ),
        "GroupLasso": (
            penalties.GroupLasso(50.0, axis=None),
            partial(reference.group_lasso, strength=50),
        ),
    }


def projection(ours, theirs, shape=(SIZE,)):
    y, metric = draw(3, *shape), 2.0 ** np.round(2 * draw(4, *shape))
    step = ours.project if isinstance(ours, aj.sets.ConvexSet) else ours.prox
    found = jax.jit(lambda y, metric: step(y, metric=metric))(single(y), single(metric))
    return found, np.vectorize(theirs, signature="(n),(n)->(n)")(y, metric)


def constrained_steps():
    x, grads = np.full(1000, 1e-3), draw(5, STEPS, 1000)
    found, _ = train(aj.adagrad(RATE, constraint=aj.sets.Simplex()), single(x), single(grads))
    return found, reference.adagrad(x, grads, RATE, after=lambda y, b: reference.simplex(y, b, 1))


def projections():
    for name, pair in regularisers().items():
        yield Check(f"`{name}` in a metric", functools.partial(projection, *pair), 1e-5)
    pair = aj.sets.Simplex(axis=-1), functools.partial(reference.simplex, total=1)
    yield Check("`Simplex` on each row", functools.partial(projection, *pair, (100, 50)), 1e-5)
    yield Check("`adagrad` on a simplex", constrained_steps, 1e-4)


def lookups():
    """A table, batches of repeated ids with weights, and the dense gradient of each batch."""
    table, weights = draw(6, 500, 16), draw(7, STEPS, 128, 16)
    ids = (500 ** np.random.default_rng(8).uniform(size=(STEPS, 128))).astype(np.int32) - 1
    grads = np.zeros((STEPS, *table.shape))
    np.add.at(grads, (np.arange(STEPS)[:, None], ids), weights)
    return table, (ids, single(weights)), grads


def lazy_steps(tx, theirs):
    table, batches, grads = lookups()
    gradient = aj.sparse.grad(lambda table, batch: jnp.sum(table[batch[0]] * batch[1]))
    tx = aj.sparse.lazy(tx)
    found, state = train(tx, single(table), batches, gradient)
    return aj.sparse.catch_up(tx, state, found)[0] - table, theirs(table, grads, RATE) - table


def sparse_product():
    """The gradient of least squares, on rows of very uneven lengths."""
    a = draw(9, 300, 400) * (
        np.random.default_rng(10).uniform(size=(300, 400)) < 1 / np.arange(1, 301)[:, None]
    )
    x, matrix = draw(11, 400), aj.sparse.SparseMatrix.from_scipy(scipy.sparse.csr_array(a))
    found = jax.jit(jax.grad(lambda x, a: jnp.sum((a @ x) ** 2) / 2))(single(x), matrix)
    return found, a.T @ (a @ x)


def sparse_steps():
    partial = functools.partial
    cases = {
        name: (METHODS[name](RATE), reference.METHODS[name])
        for name in ("sgd", "adagrad", "rowwise_adagrad", "ftrl")
    }
    cases["adagrad` with `weight_decay"] = (
        aj.adagrad(RATE, weight_decay=0.1),
        partial(reference.adagrad, decay=0.1),
    )
    cases["adagrad` with `L1"] = (
        aj.adagrad(RATE, penalty=aj.penalties.L1(0.05)),
        partial(reference.adagrad, after=lambda y, b: reference.soft(y, 0.05 / b)),
    )
    for name, pair in cases.items():
        yield Check(f"Lazy `{name}`", partial(lazy_steps, *pair), 1e-4)
    yield Check("`SparseMatrix`", sparse_product, 1e-5)


def least_squares(x, batch):
    return jnp.mean((jnp.matmul(batch[0], x, precision="highest") - batch[1]) ** 2) / 2


def regression():
    a = draw(12, 512, 32) * 2.0 ** (np.arange(32) % 3)
    return a, np.float32(a @ draw(13, 32) / 8 + draw(14, 512) / 8).astype(float)


def solve(optimizer=None, steps=3000, **options):
    data = tuple(map(single, regression()))
    x0 = jnp.zeros(32, jnp.float32)
    return aj.minimize(
        least_squares, x0, optimizer, steps=steps, data=data, progress=False, **options
    )


def optimum(step):
    """The fixed point of proximal gradient steps, given the proximal step."""
    (a, b), x = regression(), np.zeros(32)
    hessian, pull = a.T @ a / len(b), a.T @ b / len(b)
    metric = np.linalg.eigvalsh(hessian)[-1]
    for _ in range(600):
        x = step(x - (hessian @ x - pull) / metric, metric)
    return x


def converged(expected, **options):
    result = solve(tol=1e-4, **options)
    assert result.converged, f"its status is {result.status!r}"
    return result.params, expected()


def certificate():
    """The certified lower bound is the optimum, and is not above it."""
    (a, b), result = regression(), solve(constraint=aj.sets.Simplex(), tol=1e-4)
    points = np.asarray(result.params, float), optimum(lambda y, b: reference.simplex(y, b, 1))
    loss, least = (np.mean((a @ x - b) ** 2) / 2 for x in points)
    assert result.gap >= loss - least - 1e-6 * least, f"{result.gap} is under {loss - least}"
    return loss - result.gap, least


def derivative():
    """Of the sum of ridge regression's solution, in the penalty's strength."""
    a, b = regression()
    matrix = a.T @ a / len(b) + np.eye(32)
    expected = -np.linalg.solve(matrix, np.linalg.solve(matrix, a.T @ b / len(b))).sum()

    def total(l2):
        return solve(penalty=aj.penalties.ElasticNet(0.0, l2), tol=1e-5).params.sum()

    return jax.jit(jax.grad(total))(1.0), expected


def batches():
    (a, b), x = regression(), np.zeros(32)
    for rows in np.resize(np.arange(512), (STEPS, 64)):
        x -= 0.01 * (a[rows] @ x - b[rows]) @ a[rows] / 64
    return solve(aj.sgd(0.01), STEPS, batch_size=64, sampling="in_order").params, x


def solves():
    partial, sets = functools.partial, aj.sets
    l1, row = aj.penalties.L1(0.05), np.ones((1, 32))
    lasso = partial(optimum, lambda y, b: reference.soft(y, 0.05 / b))
    cases = {
        "with no set": (lambda: np.linalg.lstsq(*regression())[0], {}),
        "on `NonNegative`": (
            lambda: scipy.optimize.nnls(*regression())[0],
            {"constraint": sets.NonNegative()},
        ),
        "with `L1`": (lasso, {"penalty": l1}),
        "with `adagrad` and `L1`": (lasso, {"optimizer": aj.adagrad(0.1, penalty=l1)}),
        "with `inequalities`": (
            partial(optimum, partial(reference.l2_ball, radius=0.5)),
            {"inequalities": lambda x: jnp.sum(x**2) - 0.25},
        ),
        "with `equalities`": (
            partial(optimum, partial(reference.affine, matrix=row, offset=1)),
            {"equalities": lambda x: x.sum() - 1},
        ),
    }
    for name, (expected, options) in cases.items():
        yield Check(f"`minimize` {name}", partial(converged, expected, **options), 1e-3)
    yield Check("`minimize`'s gap on a simplex", certificate, 1e-3)
    yield Check("`minimize` under `jit` and `grad`", derivative, 1e-3)
    yield Check("`minimize` in batches", batches, 1e-5)


def everything():
    return [*optimizers(), *projections(), *sparse_steps(), *solves()]
