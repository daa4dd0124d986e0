"""The notebook runs from top to bottom, on the public API alone."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers.scripted_runs import rough_night
from tests.helpers.servers import REPOSITORY


@pytest.mark.slow
def test_the_notebook_finds_the_newest_run_and_plots_it(tmp_path, monkeypatch):
    run = rough_night(tmp_path / "runs")
    (tmp_path / "notebooks").mkdir()
    for name in ("EXPMGR_RUN", "MPLBACKEND"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(REPOSITORY / "notebooks/history.ipynb", as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not re.search(r"(from|import) expmgr\.|\._", "\n".join(cell.source for cell in code))
    notebook.cells.append(nbformat.v4.new_code_cell("import sys; assert not {'torch', 'mlflow'} & set(sys.modules)"))

    NotebookClient(notebook, startup_timeout=300, resources={"metadata": {"path": tmp_path / "notebooks"}}).execute()

    outputs = [output for cell in code for output in cell.outputs]
    printed = "".join(output.get("text", "") for output in outputs)
    assert f"demo/{run.id}: finished at step 50, 7 steps lost, goodput 68%" in printed
    assert "loss: 50 points" in printed
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
