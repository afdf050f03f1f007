"""Finds each contender's step size, and its shortest run that reaches AdamW's score.

    python -m benchmarks.networks_search --data-dir DIR

Nothing is timed. Every trial goes into `networks_trials.csv`, and one that is there is not run
again: delete a contender's rows after changing it. The choices follow from that file alone.

Every contender tries four step sizes on the first seed, and then at most four lengths of run. The
score to reach is AdamW's median over three seeds at the task's full length, and a run reaches it
if its own median does.
"""

import argparse
import csv
import functools
import math
import statistics
from pathlib import Path
from typing import NamedTuple

from benchmarks.networks_tasks import CONTENDERS, SEEDS, TASKS, Trainer, load

TRIALS = Path(__file__).with_name("networks_trials.csv")
FIELDS = ("task", "contender", "rate", "steps", "seed", "score")
RATES = LENGTHS = 4


class Choice(NamedTuple):
    """A step size, and the shortest run that reached the score, if any did."""

    rate: float
    steps: int | None


class Search:
    """The search on one task."""

    def __init__(self, name, task):
        self.name, self.task = name, task
        self.trainer = functools.cache(functools.partial(Trainer, task))
        with TRIALS.open(newline="") as file:
            self.known = {tuple(row[:-1]): float(row[-1]) for row in list(csv.reader(file))[1:]}

    def score(self, contender, rate, steps, seed):
        key = tuple(map(str, (self.name, contender, rate, steps, seed)))
        if key not in self.known:
            trainer = self.trainer(contender)
            score = trainer.score(trainer.train(trainer.start(seed), rate, steps))
            self.known[key] = rounded(score)
            with TRIALS.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerow((*key, self.known[key]))
        return self.known[key]

    def best_rate(self, contender, steps):
        """Extends a grid on the side of its best point."""

        def rate(power):
            return float(f"{self.task.rate * self.task.rate_factor**power:.3g}")

        def score(power):
            return self.score(contender, rate(power), steps, SEEDS[0])

        tried = [0, 1]
        while len(tried) < RATES:
            low, high = min(tried), max(tried)
            tried.append(low - 1 if score(low) <= score(high) else high + 1)
        return rate(min(tried, key=score))

    @functools.cached_property
    def target(self):
        rate = self.best_rate("AdamW", self.task.steps)
        return statistics.median(self.score("AdamW", rate, self.task.steps, s) for s in SEEDS)

    def reaches(self, contender, rate, steps):
        """Whether the median does. Two seeds that agree settle that."""
        first, second, third = (
            functools.partial(self.score, contender, rate, steps, seed) for seed in SEEDS
        )
        agree = (first() <= self.target) == (second() <= self.target)
        return (first() if agree else third()) <= self.target

    def choose(self, contender):
        """AdamW shortens its run while it can; the others bisect the task's span."""
        full = self.task.steps
        low, high = (full * share for share in self.task.span)
        if contender == "AdamW":
            rate, steps = self.best_rate(contender, full), full
            for _ in range(LENGTHS - 1):
                shorter = round(steps * (low / high) ** 2**-LENGTHS)
                if not self.reaches(contender, rate, shorter):
                    break
                steps = shorter
            return Choice(rate, steps)
        rate, shortest = self.best_rate(contender, round(math.sqrt(low * high))), None
        for _ in range(LENGTHS):
            steps = round(math.sqrt(low * high))
            if self.reaches(contender, rate, steps):
                high = shortest = steps
            else:
                low = steps
        return Choice(rate, shortest)


def rounded(score):
    return float(f"{score:.5g}")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.networks_search", description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="the folder of Tiny Shakespeare and MNIST")
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS)
    parser.add_argument("--contenders", nargs="*", choices=CONTENDERS, default=CONTENDERS)
    args = parser.parse_args()
    if not TRIALS.exists():
        TRIALS.write_text(",".join(FIELDS) + "\n")
    for name in args.tasks:
        if task := load(name, args.data_dir):
            search = Search(name, task)
            for contender in args.contenders:
                print(name, contender, search.choose(contender), search.target, flush=True)


if __name__ == "__main__":
    main()
