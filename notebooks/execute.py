"""Run the notebooks and save their outputs: python notebooks/execute.py [NOTEBOOK...]"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def executed(path: Path, skipped_tag: str = "skip-execution") -> nbformat.NotebookNode:
    notebook = nbformat.read(path, as_version=4)
    return NotebookClient(
        notebook, timeout=600, record_timing=False, skip_cells_with_tag=skipped_tag
    ).execute()


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        nbformat.write(executed(path), path)
        print(f"saved {path.name}")
