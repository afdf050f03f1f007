"""Prints the two tables as Markdown, row by row. The exit status is 1 if any row failed."""

import argparse
import sys
import time

import jax
import optax

from benchmarks import device
from benchmarks.device import checks, speed
from benchmarks.harness import duration, race, ratio

LAST_START = 420  # the seconds after which no timing begins, so that all ends in 8 minutes


def show(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells):
    print()
    show(*cells)
    show(*["---"] * len(cells))


def cause(error):
    first = str(error).partition("\n")[0]
    return f"**failed**: {type(error).__name__}: {first[:200]}"


def check_all(cases):
    """Returns the number that failed. One that raises does not stop the others."""
    heading("Check", "Relative error", "Limit", "Passed")
    failures = 0
    for check in cases:
        try:
            error = check.error()
            cells = (
                f"{error:.0e}",
                f"{check.limit:.0e}",
                "yes" if error <= check.limit else "**no**",
            )
        except Exception as fault:
            cells = "", "", cause(fault)
        show(check.name, *cells)
        failures += cells[-1] != "yes"
    return failures


def time_all(cases, deadline):
    """Returns the number that raised."""
    heading("Step", "Ours", "Optax", "Speed-up")
    failures = 0
    for name, build in cases.items():
        if time.monotonic() > deadline:
            show(name, "", "", "not run: out of time")
            continue
        try:
            times = race(build(), rounds=5)
            show(name, *map(duration, times.values()), ratio(times["Optax"] / times["ours"]))
        except Exception as fault:
            show(name, "", "", cause(fault))
            failures += 1
    return failures


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.device", description=device.__doc__)
    parser.add_argument("--only", choices=["checks", "speed"], help="run one of the two parts")
    only, began, failures = parser.parse_args().only, time.monotonic(), 0
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, Optax {optax.__version__}.")
    if only != "speed":
        failures += check_all(checks.everything())
    if only != "checks":
        failures += time_all(speed.everything(), began + LAST_START)
    print(f"\n{failures or 'None'} failed, in {time.monotonic() - began:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
