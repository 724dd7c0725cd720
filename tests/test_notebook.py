from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[1] / "examples/time_a_loader.ipynb"


@pytest.mark.slow
def test_the_notebook_shows_timing_diagnosis_and_a_call_graph(home, program, monkeypatch):
    program("dot")
    for setting in "IPYTHONDIR", "JUPYTER_DATA_DIR":  # so that the kernel is this Python's
        monkeypatch.setenv(setting, str(home))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": home}}).execute()
    _, timing, diagnosis, profile = (str(cell.outputs) for cell in cells)
    assert "40 batches" in timing
    assert all(stage in diagnosis for stage in ("read", "transform", "backward"))
    assert "refanto/" in profile
    assert "image/png" in profile
