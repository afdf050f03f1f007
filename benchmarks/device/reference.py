"""The methods and projections as plain float64 NumPy, at the library's default settings."""

import functools

import numpy as np

from benchmarks.device import kronecker


def soft(u, k):
    return np.sign(u) * np.maximum(abs(u) - k, 0)


def sgd(x, grads, rate):
    return x - rate * grads.sum(axis=0)


def adagrad(x, grads, rate, pool=lambda squares: squares, decay=0.0, after=lambda y, metric: y):
    total = 0
    for g in grads:
        total = total + pool(g**2)
        metric = (np.sqrt(total) + 1e-10) / rate
        x = after((1 - rate * decay) * x - g / metric, metric)
    return x


def rmsprop(x, grads, rate):
    v = 0
    for g in grads:
        v = 0.9 * v + 0.1 * g**2
        x = x - rate * g / (np.sqrt(v) + 1e-8)
    return x


def adadelta(x, grads, rate):
    v = u = 0
    for g in grads:
        v = 0.9 * v + 0.1 * g**2
        delta = g * np.sqrt((u + 1e-6) / (v + 1e-6))
        u, x = 0.9 * u + 0.1 * delta**2, x - rate * delta
    return x


def adam(x, grads, rate, peak=False, decay=0.0):
    m = v = top = 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        top = np.maximum(top, v) if peak else v
        direction = m / (1 - 0.9**t) / (np.sqrt(top / (1 - 0.999**t)) + 1e-8)
        x = (1 - rate * decay) * x - rate * direction
    return x


def adamnc(x, grads, rate):
    m = total = 0
    for t, g in enumerate(grads, 1):
        m, total = 0.9 * m + 0.1 * g, total + g**2
        x = x - rate * m / (np.sqrt(total / t) + 1e-8)
    return x


def dual_averaging(x, grads, rate):
    return x - rate * grads.sum(axis=0) / (np.sqrt(np.sum(grads**2, axis=0)) + 1e-10)


def accelerated_adagrad(x, grads, rate):
    y, z, c, v = x, x, 1, 0
    for g in grads:
        v = v + (c * g) ** 2
        z = z - rate * c * g / (np.sqrt(v) + 1e-10)
        y, c = y + (z - y) / c, (1 + np.sqrt(1 + 4 * c**2)) / 2
    return y + (z - y) / c


def full_matrix_adagrad(x, grads, rate):
    rows = grads.reshape(len(grads), -1)
    for t, g in enumerate(rows, 1):
        _, values, basis = np.linalg.svd(rows[:t], full_matrices=False)
        x = x - rate * (basis @ g / (values + 1e-10) @ basis).reshape(x.shape)
    return x


# From a start, a sequence of gradients and a step size to the last iterate.
METHODS = {
    "accelerated_adagrad": accelerated_adagrad,
    "adadelta": adadelta,
    "adagrad": adagrad,
    "adagrad_norm": functools.partial(adagrad, pool=np.sum),
    "adam": adam,
    "adamnc": adamnc,
    "adamw": functools.partial(adam, decay=1e-4),
    "amsgrad": functools.partial(adam, peak=True),
    "dual_averaging": dual_averaging,
    "ftrl": adagrad,  # which it equals, with no set or penalty
    "full_matrix_adagrad": full_matrix_adagrad,
    "rmsprop": rmsprop,
    "rowwise_adagrad": functools.partial(adagrad, pool=lambda s: s.mean(axis=1, keepdims=True)),
    "sgd": sgd,
    "shampoo": kronecker.shampoo,
    "soap": kronecker.soap,
}


def _bisect(point, excess, low=-1e9):
    """`point(t)` at the least t above `low` where `excess`, which falls with t, is at most 0."""
    high = 1e9
    for _ in range(120):
        middle = (low + high) / 2
        low, high = (middle, high) if excess(point(middle)) > 0 else (low, middle)
    return point(high)


def simplex(y, metric, total, cap=np.inf):
    return _bisect(lambda t: np.clip(y - t / metric, 0, cap), lambda x: x.sum() - total)


def l1_ball(y, metric, radius):
    return _bisect(lambda t: soft(y, t / metric), lambda x: abs(x).sum() - radius, 0)


def l2_ball(y, metric, radius):
    return _bisect(lambda t: y * metric / (metric + t), lambda x: np.linalg.norm(x) - radius, 0)


def affine(y, metric, matrix, offset):
    scale = metric**-0.5
    return y - scale * np.linalg.lstsq(matrix * scale, matrix @ y - offset)[0]


def halfspace(y, metric, normal, offset):
    return y if normal @ y <= offset else affine(y, metric, normal[None], offset)


def group_lasso(y, metric, strength):
    """The x with `metric (y - x) = t x`, where `t |x|` is the strength."""
    if np.linalg.norm(metric * y) <= strength:
        return 0 * y
    return y - _bisect(
        lambda t: y * t / (metric + t), lambda cut: strength - np.linalg.norm(metric * cut), 0
    )
