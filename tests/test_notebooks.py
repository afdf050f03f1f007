"""Every notebook runs, at reduced size."""

from pathlib import Path

import nbclient
import nbformat
import pytest
from samples import TEXT, write_a9a, write_mnist

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    write_mnist(tmp_path)
    write_a9a(tmp_path)
    (tmp_path / "input.txt").write_text(TEXT, encoding="utf-8")
    notebook = nbformat.read(path, as_version=4)
    (settings,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    settings.source = f"STEPS, EPOCHS, SEEDS, RATINGS, DATA_DIR = 200, 1, 1, 10_000, r'{tmp_path}'"
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs)
