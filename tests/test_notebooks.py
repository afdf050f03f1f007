"""Every notebook runs, at reduced size."""

import importlib.util
import re
from pathlib import Path

import jax
import nbclient
import nbformat
import numpy as np
import pytest
from samples import TEXT, write_a9a, write_mnist

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
SMALL = {"STEPS": 200, "EPOCHS": 1, "SEEDS": 1, "RATINGS": 10_000, "LAYERS": 1, "WIDTH": 8}


def code(path):
    notebook = nbformat.read(path, as_version=4)
    return notebook, [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # the runs are shorter than compiling
    write_mnist(tmp_path)
    write_a9a(tmp_path)
    (tmp_path / "input.txt").write_text(TEXT, encoding="utf-8")
    notebook, cells = code(path)
    (settings,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    for name, value in (SMALL | {"DATA_DIR": str(tmp_path)}).items():
        settings.source += f"\n{name} = {value!r}"
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert any("image/png" in output.get("data", ()) for cell in cells for output in cell.outputs)


def test_every_notebook_installs_the_library_without_replacing_jax_or_numpy(monkeypatch):
    (source,) = {code(path)[1][0].source for path in NOTEBOOKS}
    find, commands = importlib.util.find_spec, []
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == "adagrad_jax" else find(n)
    )
    exec(re.sub("%(.*)", r"commands.append(f'\1')", source), {"commands": commands})
    assert commands[0].startswith("pip install")
    assert commands[0].endswith(f" jax=={jax.__version__} numpy=={np.__version__}")
