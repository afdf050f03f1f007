"""A linear model on a user's own file."""

from pathlib import Path
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from adagrad_jax._trees import PyTree
from adagrad_jax.lab.datasets import Examples, load_libsvm
from adagrad_jax.lab.files import InputError, require
from adagrad_jax.lab.problems.base import Maker, Problem, digest
from adagrad_jax.lab.problems.linear import Fit, Loss, predict, zero_weights
from adagrad_jax.lab.schema import Constraint, Penalty, Table
from adagrad_jax.sparse import SparseMatrix


class Libsvm(Table):
    """The mean loss of a linear model. The data are never made dense.

    Attributes:
        file: The training file.
        test_file: A held-out file, if any.
        loss: The logistic and hinge losses need two classes, of which the larger is positive.
        constraint: A set for the weights, if any.
        penalty: A penalty on the weights, if any.
        intercept: Whether to add an intercept, which neither of those applies to.
    """

    kind: Literal["libsvm"] = "libsvm"
    file: str
    test_file: str | None = None
    loss: Literal["logistic", "hinge", "squared", "absolute"] = "logistic"
    constraint: Constraint | None = None
    penalty: Penalty | None = None
    intercept: bool = False

    def prepare(self, folder: Path | None = None) -> Maker:
        """Reads the files, and returns a function that gives the same problem for every seed."""
        paths = [require(folder or Path(), name) for name in (self.file, self.test_file) if name]
        files, loss = load_libsvm(*paths), Loss(self.loss)
        classifies = self.loss in ("logistic", "hinge")
        if classifies:
            files = _as_signs(files, paths)
        training, *tests = ((SparseMatrix.from_scipy(a), jnp.asarray(y)) for a, y in files)

        def metrics(params: PyTree) -> dict[str, Array]:
            found = {"nonzeros": jnp.count_nonzero(params["weights"])}
            for features, labels in tests:
                found["test_loss"] = loss(params, (features, labels))
                if classifies:
                    found["test_error"] = jnp.mean((predict(params, features) > 0) != (labels > 0))
            return found

        the_set, penalty = (t.build() if t else None for t in (self.constraint, self.penalty))
        fit = Fit(loss, tuple(files[0]), the_set, penalty, self.intercept)
        if self.intercept:
            the_set, penalty = (x and {"weights": x} for x in (the_set, penalty))
        problem = Problem(
            loss,
            zero_weights(fit.size, self.intercept),
            training,
            the_set,
            penalty,
            metrics,
            fit.optimum(),
            features=None if self.loss == "squared" or self.intercept else files[0].features,
            digest=digest(*(x for a, y in files for x in (a.data, a.indices, a.indptr, y))),
        )
        return lambda seed: problem


def _as_signs(files: list[Examples], paths: list[Path]) -> list[Examples]:
    classes = np.unique(files[0].labels)
    if len(classes) != 2:
        raise InputError(
            f"{paths[0]}: this loss needs two different labels, but there are {len(classes)}. "
            'For regression, set `loss = "squared"` or `"absolute"`.'
        )
    for path, file in zip(paths, files, strict=True):
        for label in np.setdiff1d(file.labels, classes):
            raise InputError(f"{path}: the label {label:g} does not occur in {paths[0]}.")
    return [Examples(a, np.where(y == classes[1], 1.0, -1.0)) for a, y in files]
