"""The `adagrad-jax` command."""

import io
import os
import sys


def main() -> None:
    """Runs the command, or says how to install what it needs."""
    # By default XLA's CPU backend compiles only the tiniest loops to one kernel. This limit, in
    # bytes a step, takes in the small experiments. A user's own flags come later, and so win.
    flag = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"
    own = os.environ.get("XLA_FLAGS", "").strip()
    if not own or own.startswith("--"):  # XLA takes anything else for the path of a file of flags
        os.environ["XLA_FLAGS"] = f"{flag} {own}"
    if isinstance(sys.stdout, io.TextIOWrapper):  # a title may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from adagrad_jax.lab import cli
    except ModuleNotFoundError as error:
        sys.exit(
            f"adagrad-jax: {error.name} is not installed. The command needs the `lab` extra: "
            'in a checkout, run `pip install ".[lab]"`.'
        )
    sys.exit(cli.main())


if __name__ == "__main__":
    main()
