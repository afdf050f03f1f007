"""The sets and penalties of a parameter tree, as one function."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from adagrad_jax import penalties
from adagrad_jax._numerics import is_inexact, scalar_dtype, widen
from adagrad_jax._reuse import is_data
from adagrad_jax._sharding import take_rows
from adagrad_jax._trees import (
    Path,
    PyTree,
    by_path,
    describe,
    flatten,
    is_none,
    nodes_at_leaves,
)
from adagrad_jax.geometry import _joint
from adagrad_jax.geometry._scopes import Scope, Span, locate, unseen
from adagrad_jax.geometry.metric import Metric
from adagrad_jax.penalties import Penalty
from adagrad_jax.sets import Box, ConvexSet, Product
from adagrad_jax.sets.base import Bounds, narrow_like

T = TypeVar("T")


@jax.tree_util.register_pytree_node_class
class Regulariser:
    """A tree's penalties, plus infinity outside its sets.

    It is a pytree of their numbers, in which a set or penalty of your own is one opaque leaf.

    Args:
        constraint: A set, or a tree prefix of sets.
        penalty: A penalty, or a tree prefix of penalties.

    Examples:
        >>> both = aj.geometry.Regulariser(aj.sets.Box(-1.0, 1.0), aj.penalties.L1(0.5))
        >>> both.prox(jnp.array([0.25, 1.0, 3.0]))
        Array([0. , 0.5, 1. ], dtype=float32)
    """

    def __init__(self, constraint: PyTree = None, penalty: PyTree = None) -> None:
        self._sets = {Scope(path): s for path, s in Product(constraint).sets.items()}
        self._penalties = {Scope(path): p for path, p in penalties.entries(penalty).items()}
        self._check_pairs()

    @classmethod
    def _of(cls, sets: Mapping[Scope, ConvexSet], terms: Mapping[Scope, Penalty]) -> "Regulariser":
        made = object.__new__(cls)
        made._sets, made._penalties = dict(sets), dict(terms)
        return made

    def tree_flatten(self) -> tuple[Any, Any]:
        """The sets and penalties, and what each covers."""
        children = list(self._sets.values()), list(self._penalties.values())
        return children, (tuple(self._sets), tuple(self._penalties))

    @classmethod
    def tree_unflatten(cls, scopes: Any, children: Any) -> "Regulariser":
        """The inverse of `tree_flatten`."""
        return cls._of(
            *(dict(zip(*pair, strict=True)) for pair in zip(scopes, children, strict=True))
        )

    @classmethod
    def join(cls, steps: Iterable[tuple["Regulariser", Iterable[Path]]]) -> "Regulariser":
        """The problem of several steps, each of which sees only the leaves at its paths."""
        sets: dict[Scope, ConvexSet] = {}
        terms: dict[Scope, Penalty] = {}
        for step, paths in steps:
            seen = tuple(paths)
            _merge(sets, step._sets, seen, "constraint")
            _merge(terms, step._penalties, seen, "penalty")
        joined = cls._of(sets, terms)
        joined._check_pairs()
        return joined

    def __repr__(self) -> str:
        sets, terms = (
            {describe(scope.path): entry for scope, entry in entries.items()}
            for entries in (self._sets, self._penalties)
        )
        return f"Regulariser(constraint={sets}, penalty={terms})"

    def __bool__(self) -> bool:
        return self.has_sets or self.has_penalties

    @property
    def has_sets(self) -> bool:
        """Whether any leaf is constrained."""
        return bool(self._sets)

    @property
    def has_penalties(self) -> bool:
        """Whether any leaf is penalised."""
        return bool(self._penalties)

    def _check_pairs(self) -> None:
        for here, the_set in self._sets.items():
            for there, term in self._penalties.items():
                if here.meets(there) and not _joint.has_joint_step(the_set, term):
                    raise ValueError(
                        f"{type(term).__name__} and {type(the_set).__name__} both apply to "
                        f"{describe(max(here.path, there.path, key=len))}, and have no exact joint "
                        "step here. `L1` and `ElasticNet` combine with a `Box`; otherwise choose one."
                    )

    def _placed_sets(self, tree: PyTree) -> list[tuple[ConvexSet, Span]]:
        return list(zip(self._sets.values(), locate(self._sets, tree, "constraint"), strict=True))

    def check(self, params: PyTree) -> None:
        """Raises if the sets or penalties do not fit `params`, or a set is empty."""
        if not self or not jax.tree.leaves(params):
            return
        for name, entries in (("constraint", self._sets), ("penalty", self._penalties)):
            for scope, span in zip(entries, locate(entries, params, name), strict=True):
                if not span.covered:
                    raise unseen(name, scope.path)
        leaves = jax.tree.leaves(params, is_none)
        for the_set, span in self._placed_sets(params):
            the_set.bounds(span.subtree(leaves))
            the_set.check(span.subtree(leaves))

    def check_frozen(self, point: PyTree, params: PyTree) -> None:
        """Refuses a set that ties a parameter that is None in `point` to others that are not."""
        paths, (xs, stored) = list(by_path(point)), nodes_at_leaves(point, point, params)
        for the_set, span in self._placed_sets(point):
            ties = the_set.axis is None and not isinstance(the_set, Box)
            frozen = [i for i in span.covered if xs[i] is None and is_inexact(stored[i])]
            if ties and frozen and any(xs[i] is not None for i in span.covered):
                raise ValueError(
                    f"{describe(paths[frozen[0]])} has no gradient, but {type(the_set).__name__} "
                    "ties it to other leaves. Give the set for the trained leaves only."
                )

    def check_in_basis(self, method_name: str) -> None:
        """Raises unless the step is exact in a metric that is diagonal only in some basis."""
        for the_set in self._sets.values():
            if not _joint.turns(the_set):
                raise ValueError(
                    f"`{method_name}` cannot project exactly on {the_set!r}. It takes L2Ball, "
                    "Hyperplane, Halfspace and Affine without `axis`. `adam` and "
                    "`accelerated_adagrad` take any set."
                )
        for term in self._penalties.values():
            raise ValueError(
                f"`{method_name}` has no exact proximal step for {term!r}. Use a diagonal method "
                "such as `adam` for the penalised leaves, with `optax.partition`."
            )

    def terms(self, like: PyTree) -> list[tuple[ConvexSet | None, Penalty | None]]:
        """The set and the penalty of each leaf of `like`, None leaves included."""
        sets = _of_each_leaf(self._sets, like, "constraint")
        return list(zip(sets, _of_each_leaf(self._penalties, like, "penalty"), strict=True))

    def bounds(self, like: PyTree) -> Bounds:
        """For each leaf, None included, the bounds (or None) that rounding must not cross."""
        leaves = jax.tree.leaves(like, is_none)
        bounds: Bounds = [(None, None)] * len(leaves)
        for the_set, span in self._placed_sets(like):
            span.spread(the_set.bounds(span.subtree(leaves)), bounds)
        return bounds

    def prox(self, point: PyTree, metric: PyTree = None, step_size: PyTree = 1.0) -> PyTree:
        """The x in the sets that minimises `step_size * penalty(x) + |x - point|_B^2 / 2`.

        Args:
            point: A tree of arrays. None and integer leaves pass through.
            metric: B, as a `Metric` or a tree of diagonal weights. None is Euclidean.
            step_size: A number, or a tree like `point` whose leaves broadcast to its own.
        """
        if not self:
            return point
        metric = metric if isinstance(metric, Metric) else Metric(metric)
        return _run(_prox, self, point, metric, step_size)

    def project(self, point: PyTree, metric: PyTree = None) -> PyTree:
        """The point of the sets that is nearest to `point` in the metric."""
        return self._of(self._sets, {}).prox(point, metric)

    def value(self, params: PyTree) -> Array:
        """The sum of the penalties at `params`."""
        return _run(_value, self._of({}, self._penalties), params)

    def contains(self, params: PyTree, tol: float | None = None) -> Array:
        """Whether `params` lies in every set, as `ConvexSet.contains` judges it."""
        leaves = _floats(params)
        inside = [s.contains(span.subtree(leaves), tol) for s, span in self._placed_sets(params)]
        return jnp.array(inside, bool).all()

    def conjugate(self, direction: PyTree) -> Array:
        """The largest `<direction, x> - penalty(x)` over the sets; possibly infinite."""
        return _run(_conjugate, self, direction)

    def at_rows(self, rows: Mapping[Path, tuple[Array, tuple[int, ...]]]) -> "Regulariser":
        """The regulariser of a tree in which some leaves hold only some of their rows.

        Args:
            rows: For the path of each such leaf, the ids of its rows and the shape of the whole.
                An id equal to the number of rows is padding.
        """
        sets = dict(self._sets)
        for path, (_, shape) in rows.items():
            for scope, entry in (*self._sets.items(), *self._penalties.items()):
                if scope.holds(path) and not entry.separates_rows(len(shape)):
                    raise ValueError(
                        f"{type(entry).__name__} ties the rows of {describe(path)} together, so "
                        "they cannot be updated lazily. Apply it to each row (`axis=-1`), or use "
                        "a dense gradient."
                    )
        for scope, box in self._sets.items():
            mine = {p[len(scope.path) :]: r for p, r in rows.items() if scope.holds(p)}
            if isinstance(box, Box) and mine:
                gathered = (_gather(side, mine) for side in (box.lower, box.upper))
                sets[scope] = object.__new__(Box)
                vars(sets[scope]).update(zip(("lower", "upper"), gathered, strict=True))
        return self._of(sets, self._penalties)


def _gather(bound: PyTree, rows: Mapping[Path, tuple[Array, tuple[int, ...]]]) -> PyTree:
    def gather(path: Path, value: Any) -> Any:
        for there, (ids, shape) in rows.items():
            if there[: len(path)] == path and np.ndim(value) == len(shape) and len(value) > 1:
                return take_rows(jnp.asarray(value), ids, mode="clip")
        return value

    return flatten(bound)[1].unflatten(gather(*item) for item in by_path(bound).items())


def _run(function: Callable[..., T], *args: Any) -> T:
    """Calls `function`, compiled unless an argument holds an object of the user's."""
    return (_COMPILED[function] if is_data(args) else function)(*args)


def _floats(tree: PyTree) -> list[Any]:
    return [x if is_inexact(x) else None for x in jax.tree.leaves(tree, is_none)]


def _of_each_leaf(entries: Mapping[Scope, T], tree: PyTree, name: str) -> list[T | None]:
    owners: list[T | None] = [None] * len(jax.tree.leaves(tree, is_none))
    for entry, span in zip(entries.values(), locate(entries, tree, name), strict=True):
        for i in span.covered:
            owners[i] = entry
    return owners


def _merge(into: dict[Scope, T], more: dict[Scope, T], seen: tuple[Path, ...], name: str) -> None:
    earlier = dict(into)
    for scope, entry in more.items():
        narrowed = Scope(scope.path, tuple(filter(scope.holds, seen)))
        if not narrowed.only:
            if seen:
                raise unseen(name, scope.path)
            continue
        for there, other in earlier.items():
            repeated = name == "constraint" and there == narrowed and _same(other, entry)
            if there.meets(narrowed) and not repeated:
                raise ValueError(
                    f"Two steps give {describe(max(there.path, scope.path, key=len))} a `{name}`: "
                    f"{other!r} and {entry!r}. Give it to the last step only."
                )
        into[narrowed] = entry


def _same(first: Any, second: Any) -> bool:
    (a, structure), (b, other) = jax.tree.flatten(first), jax.tree.flatten(second)
    return structure == other and all(x is y for x, y in zip(a, b, strict=True))


def _prox(regulariser: Regulariser, point: PyTree, metric: Metric, step_size: PyTree) -> PyTree:
    (given, structure), floats = flatten(point), _floats(point)
    ys = [None if y is None else widen(y) for y in floats]
    weights, bases = nodes_at_leaves(point, metric.weights, metric.bases)
    weights = [1.0 if b is None else b for b in weights]
    one_size = jax.tree_util.all_leaves([step_size])
    sizes = [step_size] * len(ys) if one_size else structure.flatten_up_to(step_size)
    terms = regulariser.terms(point)
    for i, (the_set, term) in enumerate(terms):
        if bases[i] is not None and (term or (the_set and not _joint.turns(the_set))):
            regulariser.check_in_basis("Metric(bases=...)")
        if ys[i] is not None and term is not None:
            ys[i] = term.prox_leaf(ys[i], weights[i], sizes[i], None)
    for the_set, span in regulariser._placed_sets(point):
        members = [i for i in span.covered if ys[i] is not None and ys[i].size]
        if any(bases[i] is not None for i in members):
            parts = ([tree[i] for i in members] for tree in (ys, weights, bases))
            for i, x in zip(members, _joint.project_in_bases(the_set, *parts), strict=True):
                ys[i] = x
        elif members:
            local = None if metric.weights is None else span.subtree(weights)
            span.spread(flatten(the_set.project(span.subtree(ys), local))[0], ys)
    leaves = zip(given, ys, regulariser.bounds(point), strict=True)
    return structure.unflatten(x if y is None else narrow_like(y, x, *b) for x, y, b in leaves)


def _value(regulariser: Regulariser, params: PyTree) -> Array:
    dtype, pairs = (
        scalar_dtype(params),
        zip(_floats(params), regulariser.terms(params), strict=True),
    )
    values = [p.value_leaf(widen(x)) for x, (_, p) in pairs if p is not None and x is not None]
    return jnp.array([jnp.asarray(v, dtype) for v in values], dtype).sum()


def _conjugate(regulariser: Regulariser, direction: PyTree) -> Array:
    ds = [None if d is None else widen(d) for d in _floats(direction)]
    values = [
        the_set.support(span.subtree(ds))
        for the_set, span in regulariser._placed_sets(direction)
        if not isinstance(the_set, Box)
    ]
    leaves = zip(ds, regulariser.terms(direction), regulariser.bounds(direction), strict=True)
    for d, (the_set, term), (lower, upper) in leaves:
        if d is not None and (the_set is None or isinstance(the_set, Box)):
            lower = jnp.asarray(-jnp.inf if lower is None else lower, d.dtype) + jnp.zeros_like(d)
            upper = jnp.asarray(jnp.inf if upper is None else upper, d.dtype) + jnp.zeros_like(d)
            values.append(_joint.boxed_conjugate(term, d, lower, upper))
    dtype = scalar_dtype(direction)
    return jnp.array([jnp.asarray(v, dtype) for v in values], dtype).sum()


_COMPILED: dict[Any, Any] = {f: jax.jit(f) for f in (_prox, _value, _conjugate)}
