"""Runs a config."""

import bisect
import functools
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import adagrad_jax as aj
from adagrad_jax._precision import enable_x64
from adagrad_jax.lab.config import Config, bundled_configs, load_config, locate
from adagrad_jax.lab.files import InputError, StrPath
from adagrad_jax.lab.methods import AUTOMATIC, Run
from adagrad_jax.lab.problems.base import Maker, Problem
from adagrad_jax.lab.results import Curve, Experiment
from adagrad_jax.lab.schema import suggest
from adagrad_jax.lab.store import Key, Store

CHECKPOINT_SECONDS = 10.0
_STRETCH_SECONDS = 1.0  # about how often the bar moves, if the run is measured that often


class _Trainer:
    """Trains one run of a config on any seed's problem, with one compilation."""

    def __init__(self, config: Config, run: Run, make: Maker) -> None:
        self.config, self.run, self.make, problem = config, run, make, make(config.first_seed)
        batch_size = run.batch_size or config.batch_size
        self.batch_size = batch_size or problem.rows
        length: Any = run if run.steps or run.epochs else config
        steps = length.steps or math.ceil(length.epochs * problem.rows / self.batch_size)
        self.marks = aj.log_steps(steps, config.points)
        if config.spacing == "linear":
            self.marks = (
                np.unique(np.linspace(0, steps, config.points).round()).astype(int).tolist()
            )
        self.options = {
            "batch_size": batch_size,
            "sampling": config.sampling,
            "average": run.learning_rate == "theory" or any("average" in s for s in config.show),
            "progress": False,
        }
        self.method = functools.partial(run.optimizer, problem)
        self.stretch = 2**16 / self.batch_size  # the steps to take before looking at the clock

    def check(self) -> Problem:
        """The first seed's problem, if the run suits it. This traces a step, and trains nothing."""
        problem = self.make(self.config.first_seed)
        for name in set(self.config.show).difference(known := _available(problem)):
            raise ValueError(f"There is no `{name}` to show; {suggest(name, known)}")
        if self.options["batch_size"] and problem.summed:
            raise ValueError("This problem's loss is a sum over all rows; remove `batch_size`.")
        if self.batch_size > max(problem.rows, 2**20):
            raise ValueError(f"`batch_size` is far more than the {problem.rows} rows.")
        if self.marks[-1] >= 2**31 - 1:
            raise ValueError(f"It would take {self.marks[-1]} steps; the limit is 2^31 - 2.")
        if self.run.method == AUTOMATIC:
            if problem.penalty is not None:
                raise ValueError("The automatic method cannot take the problem's penalty.")
            return problem
        independent = self.config.sampling == "replacement" or not self.options["batch_size"]
        if self.run.learning_rate == "theory" and not independent:
            raise ValueError('The theorems need `sampling = "replacement"`.')
        optimizer = self.method(self.run.step_size(problem))

        def first_step(x: Any) -> Any:
            batch = problem.data
            differentiate = aj.sparse.value_and_grad if self.run.lazy else jax.value_and_grad
            value, grads = differentiate(problem.loss)(x, batch)
            extra = {"value": value, "grad": grads, "value_fn": lambda x: problem.loss(x, batch)}
            return optimizer.update(grads, optimizer.init(x), x, **extra)

        jax.eval_shape(first_step, problem.x0)
        return problem

    def begin(self, problem: Problem, seed: int) -> Curve:
        """A curve with no measurements yet."""
        run, needs_optimum = self.run, any(name.endswith("gap") for name in self.config.show)
        curve = Curve(
            label=run.label,
            seed=seed,
            learning_rate=None if run.method == AUTOMATIC else run.step_size(problem),
            batch_size=self.batch_size,
            optimum=problem.optimum() if needs_optimum and problem.optimum else None,
            steps=self.marks,
        )
        if run.learning_rate == "theory":
            curve.series["bound"] = [None, *run.bound(problem, self.marks[1:]).tolist()]
        return curve

    def minimize(self, problem: Problem, curve: Curve, x0: Any, marks: list[int]) -> aj.Result:
        """Runs to the last of `marks`."""
        options: Any = {"data": problem.data, "metrics": problem.metrics, **self.options}
        options |= {"steps": marks[-1] - curve.steps_taken, "history": marks}
        if curve.learning_rate is None:
            return aj.minimize(
                problem.loss, x0, constraint=problem.constraint, key=curve.seed, **options
            )
        rates, seeds = [curve.learning_rate], [curve.seed]
        return next(aj.sweep(problem.loss, x0, self.method, rates, seeds=seeds, **options))[2]

    def extend(self, problem: Problem, curve: Curve, x0: Any) -> aj.Checkpoint:
        """Adds a stretch to a curve.

        It ends where the run is measured anyway, so the results do not depend on the clock.
        """
        first = len(curve.series.get("loss", ()))
        last = bisect.bisect(self.marks, curve.steps_taken + self.stretch)
        began = time.perf_counter()
        result = self.minimize(problem, curve, x0, self.marks[first : max(last, first + 1, 2)])
        seconds, history = time.perf_counter() - began, result.history
        speed = (result.steps - curve.steps_taken) / seconds
        self.stretch = max(self.stretch / 2, speed * _STRETCH_SECONDS)
        found = {"loss": history.loss, "average_loss": history.average_loss}
        found |= {"certificate": history.gap, **(history.metrics or {})}
        measured = np.isin(history.step, self.marks) & np.isfinite(history.loss)
        for name, values in found.items():
            if values is not None:
                curve.series.setdefault(name, []).extend(values[measured].astype(float).tolist())
        curve.steps_taken, curve.status = result.steps, result.status
        curve.seconds += seconds
        return result.checkpoint


def _available(problem: Problem) -> list[str]:
    """The series that can be shown."""
    names = ["loss", "average_loss"]
    if problem.optimum is not None:
        names += ["gap", "average_gap", "relative_gap"]
    if np.isfinite(aj.sets.Product(problem.constraint).diameters(problem.x0).linf):
        names.append("certificate")
    return names + list(jax.eval_shape(problem.metrics, problem.x0) if problem.metrics else ())


class Plan:
    """A config whose data have been read, and whose runs have been checked against them."""

    def __init__(self, config: Config, data_dir: StrPath | None, source: StrPath) -> None:
        self.config, self.trainers, folder = config, [], Path(data_dir) if data_dir else None
        # Runs are made seed by seed, so one problem of each kind at a time is enough.
        prepare = functools.cache(lambda table: functools.lru_cache(1)(table.prepare(folder)))
        digests = set()
        with self._precision():
            for run in config.runs:
                try:
                    self.trainers.append(_Trainer(config, run, prepare(config.problem_of(run))))
                    digests.add(self.trainers[-1].check().digest or "")
                except InputError:
                    raise
                except (ValueError, TypeError) as error:
                    cause = str(error).partition("\n")[0]
                    raise InputError(f"{source}: run {run.label!r}: {cause}") from None
        self.digest = " ".join(sorted(digests)).strip() or None

    @classmethod
    def load(
        cls,
        source: StrPath,
        overrides: dict[str, Any] | None = None,
        only: Iterable[str] = (),
        data_dir: StrPath | None = None,
    ) -> "Plan":
        """The plan of a config file; `run` describes the arguments."""
        config, path = load_config(source, overrides, only), locate(source)
        is_own = path not in bundled_configs().values()
        if data_dir is None and is_own and config.problem.kind == "libsvm":
            data_dir = path.parent
        return cls(config, data_dir, path if is_own else source)

    def _precision(self) -> Any:
        return enable_x64(self.config.precision == "float64")

    def fits(self, folder: Path) -> bool:
        """Whether a folder is empty or holds this plan's results."""
        return Store(folder, self.config, self.digest).fits()

    def store(self, out: StrPath | None) -> Store:
        """The folder for its results; see `Store.choose`."""
        return Store.choose(out, self.config, self.digest)

    def execute(self, store: Store | None = None, progress: bool = True) -> Experiment:
        """Makes the runs that the store lacks."""
        config, curves = self.config, store.curves() if store else {}
        keys = [(i, seed) for i, run in enumerate(config.runs) for seed in config.seeds_of(run)]
        keys = sorted(set(keys) - curves.keys(), key=lambda key: key[::-1])
        if store:
            store.begin()
        total = sum(self.trainers[i].marks[-1] * self.trainers[i].batch_size for i, _ in keys)
        style = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        bar = tqdm(
            desc=config.name, total=total, bar_format=style, leave=False, disable=not progress
        )
        with bar, self._precision():
            for key in keys:
                curves[key] = self._train(key, store, bar)
                if store:
                    store.save_curve(key, curves[key])
        experiment = Experiment.of(config, curves)
        if store:
            store.finish(experiment)
        return experiment

    def _train(self, key: Key, store: Store | None, bar: Any) -> Curve:
        trainer = self.trainers[key[0]]
        problem = trainer.make(key[1])
        curve, x0 = trainer.begin(problem, key[1]), problem.x0
        bar.set_postfix_str(f"{trainer.run.label}, seed {key[1]}", refresh=False)
        if store:
            fresh = functools.partial(trainer.minimize, problem, curve, x0, [0])
            curve, x0 = store.checkpoint(key, lambda: fresh().checkpoint) or (curve, x0)
        saved, counted = time.monotonic(), 0
        while True:
            x0 = trainer.extend(problem, curve, x0)
            over = curve.status == "diverged" or curve.steps_taken == curve.steps[-1]
            done = (curve.steps[-1] if over else curve.steps_taken) * curve.batch_size
            bar.update(done - counted)
            counted = done
            if over:
                return curve
            if store and time.monotonic() - saved >= CHECKPOINT_SECONDS:
                store.save_checkpoint(key, curve, x0)
                saved = time.monotonic()


def run(
    source: StrPath,
    overrides: dict[str, Any] | None = None,
    *,
    only: Iterable[str] = (),
    data_dir: StrPath | None = None,
    out: StrPath | None = None,
    progress: bool = True,
) -> Experiment:
    """Runs a config, as `adagrad-jax run` does.

    Args:
        source: A bundled config's name, or a file.
        overrides: See `load_config`.
        only: See `load_config`.
        data_dir: The folder of the data files. By default MNIST is downloaded, and LIBSVM files
            are looked for beside a config file, or for a bundled config, in the current folder.
        out: The folder for the results, from which an interrupted call resumes. If None, nothing
            is written.
        progress: Whether to show a bar.

    Examples:
        >>> experiment = run("adam-periodic", only=["Adam"], progress=False)
        >>> experiment["Adam"].final("x") > 0.9
        True
    """
    plan = Plan.load(source, overrides, only, data_dir)
    return plan.execute(None if out is None else plan.store(out), progress)
