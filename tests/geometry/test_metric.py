"""Metrics that are diagonal in a basis, against dense linear algebra."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import pytest

from adagrad_jax.geometry import Basis, Metric, Regulariser
from adagrad_jax.penalties import L1
from adagrad_jax.sets import Affine, Box, Halfspace, L2Ball

_rng = np.random.default_rng(0)
Y, WEIGHTS, NORMAL = 3 * _rng.normal(size=6), _rng.uniform(0.1, 9, 6), _rng.normal(size=6)
MATRIX, TURN = _rng.normal(size=(2, 6)), np.eye(6)
TURN[:4, :4] = np.linalg.qr(_rng.normal(size=(4, 4)))[0]
DENSE = TURN.T * WEIGHTS @ TURN


class Rotation(Basis):
    def into(self, x):
        return (TURN[:4, :4] @ x.ravel()).reshape(x.shape)

    def back(self, x):
        return (TURN[:4, :4].T @ x.ravel()).reshape(x.shape)


def tree(v):
    return {"a": jnp.asarray(v[:4]).reshape(2, 2), "b": jnp.asarray(v[4:])}


def flat(x):
    return np.concatenate([x["a"].ravel(), x["b"]])


def metric():
    return Metric(tree(WEIGHTS), {"a": Rotation(), "b": None})


def test_scaling_solves_the_dense_system():
    np.testing.assert_allclose(
        flat(metric().scale(tree(Y), -2.0)), np.linalg.solve(DENSE, -2 * Y), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("the_set", "rule"),
    [
        (L2Ball(center=NORMAL), lambda x: cp.norm(x - NORMAL) <= 1),
        (Halfspace(NORMAL, -20.0), lambda x: NORMAL @ x <= -20),
        (Affine(MATRIX, 1.0), lambda x: MATRIX @ x == 1),
    ],
)
def test_a_projection_in_a_basis_matches_cvxpy(the_set, rule):
    x = cp.Variable(6)
    cp.Problem(cp.Minimize(cp.quad_form(x - Y, DENSE)), [rule(x)]).solve(cp.SCS, eps=1e-10)
    np.testing.assert_allclose(
        flat(Regulariser(the_set).project(tree(Y), metric())), x.value, atol=2e-5
    )


@pytest.mark.parametrize("regulariser", [Regulariser(Box(0.0, 1.0)), Regulariser(None, L1(1.0))])
def test_a_step_that_is_not_exact_in_a_basis_is_refused(regulariser):
    with pytest.raises(ValueError, match=r"`soap`.*exact"):
        regulariser.check_in_basis("soap")
    with pytest.raises(ValueError, match="exact"):
        regulariser.prox(tree(Y), metric())
