"""Run notebooks, scripts and the Python blocks of Markdown pages, each file in a fresh process."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

TIMEOUT = 600  # seconds; only there to end a hang


def python_blocks(page: str) -> str:
    """The page with all but its Python blocks blanked, so tracebacks give the page's lines."""
    pieces = re.split(r"^```python$(.*?)^```$", page, flags=re.MULTILINE | re.DOTALL)
    return "".join(piece if i % 2 else "\n" * piece.count("\n") for i, piece in enumerate(pieces))


def run_code(path: Path, folder: str) -> str:
    """Returns the error, or "" on success."""
    script = path.resolve()
    if path.suffix == ".md":
        script = Path(folder, path.name)
        script.write_text(python_blocks(path.read_text("utf-8")), "utf-8")
    result = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env=os.environ | {"MPLBACKEND": "Agg"},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    return f"{result.stderr}exit status {result.returncode}" if result.returncode else ""


def run_notebook(path: Path, folder: str, write: bool) -> str:
    """Returns the error, or "" on success."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, timeout=TIMEOUT, record_timing=False, coalesce_streams=True)
    try:
        inline = {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
        client.execute(cwd=folder, env=os.environ | inline)
    except CellExecutionError as error:
        return str(error)
    if write:
        for cell in notebook.cells:
            if cell.cell_type == "code":  # warnings quote the paths of whoever ran the notebook
                cell.outputs = [out for out in cell.outputs if out.get("name") != "stderr"]
        nbformat.write(notebook, path)
    return ""


def run(path: Path, write: bool) -> bool:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        is_notebook = path.suffix == ".ipynb"
        error = run_notebook(path, folder, write) if is_notebook else run_code(path, folder)
    report = f"{'FAILED' if error else 'ok':6} {time.perf_counter() - start:5.1f} s  {path}"
    print(f"{report}\n{error}".rstrip(), flush=True)
    return not error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="store the notebooks' new outputs")
    arguments = parser.parse_args()
    with ThreadPoolExecutor(2) as pool:
        passed = list(pool.map(partial(run, write=arguments.write), arguments.files))
    sys.exit(not all(passed))
