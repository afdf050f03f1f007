"""SOAP, Shampoo and AMSGrad in the eigenbasis of one block, as a plain float64 NumPy loop.

Unlike the library, it keeps the factors and the momentum in the parameters' own axes.
"""

import numpy as np

B1, B2, EPS, SHRINKAGE = 0.9, 0.95, 1e-8, 0.01


def steps(name, gradients, rate, *, every=10, nesterov=True, rotated=(True, True)):
    """Yields each move, the two bases, and the metric in them."""
    shape = gradients.shape[1:]
    bases, factors = [np.eye(n) for n in shape], [np.zeros((n, n)) for n in shape]
    m, v, largest = np.zeros((3, *shape))

    def eigenvalues(side):
        return np.diag(bases[side].conj().T @ factors[side] @ bases[side]).real

    for t, g in enumerate(gradients):
        for side in (0, 1):
            if rotated[side] and t and (t < every or t % every == 0):
                old, values = bases[side], eigenvalues(side)
                diagonal_part = (old * values) @ old.conj().T
                factors[side] = (1 - SHRINKAGE) * factors[side] + SHRINKAGE * diagonal_part
                bases[side] = np.linalg.qr(factors[side] @ old[:, np.argsort(-values)])[0]
                shares = np.abs(old.conj().T @ bases[side]) ** 2
                v, largest = (x @ shares if side else shares.T @ x for x in (v, largest))

        u, w = bases
        power = np.abs(u.conj().T @ g @ w) ** 2
        seen = [B2 * eigenvalues(side) + (1 - B2) * power.mean(1 - side) for side in (0, 1)]
        inverses = [(q * x.mean() / x) @ q.conj().T for q, x in zip(bases, seen, strict=True)]
        factors[0] = B2 * factors[0] + (1 - B2) * g @ inverses[1] @ g.conj().T / shape[1]
        factors[1] = B2 * factors[1] + (1 - B2) * g.conj().T @ inverses[0] @ g / shape[0]

        m, v = B1 * m + (1 - B1) * g, B2 * v + (1 - B2) * power
        largest = np.maximum(largest, v)
        rows, columns = eigenvalues(0), eigenvalues(1)
        outer = np.outer(rows / rows.mean(), columns / columns.mean())
        outer *= (rows.mean() + columns.mean()) / 2
        squares = {"soap": v, "shampoo": outer, "amsgrad": largest}[name]
        metric = np.sqrt(squares / (1 - B2 ** (t + 1))) + EPS
        direction = m / (1 - B1 ** (t + 1))
        if nesterov:
            direction = B1 * m / (1 - B1 ** (t + 2)) + (1 - B1) * g / (1 - B1 ** (t + 1))
        yield -rate * u @ (u.conj().T @ direction @ w / metric) @ w.conj().T, (u, w), metric


def soap(x, gradients, rate):
    """The last iterate at the defaults, for sides of 2 to 64, neither twice the other."""
    return x + sum(move for move, *_ in steps("soap", gradients, rate))


def shampoo(x, gradients, rate):
    """The same for Shampoo."""
    return x + sum(move for move, *_ in steps("shampoo", gradients, rate))
