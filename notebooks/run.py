"""Run the notebooks, each of which asserts its own claims.

python notebooks/run.py                  all of them
python notebooks/run.py 4_self_play      those named
python notebooks/run.py --write          and store their outputs
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

HERE = Path(__file__).resolve().parent
SECONDS_PER_CELL = 600
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def execute(notebook):
    """Run `notebook` in place, in a new kernel of this interpreter."""
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(
            # With no folder to search, "python3" is this interpreter and not an installed kernel.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            connection_file=os.path.join(folder, "kernel.json"),
            transport="tcp" if os.name == "nt" else "ipc",
            ip="127.0.0.1" if os.name == "nt" else os.path.join(folder, "kernel"),
        )
        client = NotebookClient(
            notebook, manager, timeout=SECONDS_PER_CELL, record_timing=False, coalesce_streams=True
        )
        # A backend chosen outside would keep the figures out of the notebook.
        environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        client.execute(cwd=folder, env=environment, cleanup_kc=True)
    notebook.metadata = nbformat.from_dict(METADATA)


def warnings_in(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", []))
    return "".join(output.text for output in outputs if output.get("name") == "stderr")


def run(path, write):
    """Returns what went wrong, if anything did."""
    notebook = nbformat.read(path, as_version=4)
    try:
        execute(notebook)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        return str(error)
    warnings = warnings_in(notebook)
    if write and warnings:
        return f"Not stored, since warnings would be stored with it:\n{warnings}"
    if write:
        nbformat.write(notebook, path)
    print(warnings, end="", file=sys.stderr)
    return None


def main():
    notebooks = {path.stem: path for path in sorted(HERE.glob("*.ipynb"))}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", type=lambda name: Path(name).stem)
    parser.add_argument("--write", action="store_true", help="store the outputs")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in notebooks]:
        parser.error(f"no notebook {unknown[0]!r}; there are {', '.join(notebooks)}")

    failures = 0
    for name in arguments.names or notebooks:
        start = time.monotonic()
        problem = run(notebooks[name], arguments.write)
        seconds = time.monotonic() - start
        print(f"{name:<14}{seconds:6.1f} s  {'FAILED' if problem else 'ok'}", flush=True)
        if problem:
            print(problem, file=sys.stderr)
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
