"""Run the lessons and recipes, and write them as HTML with their pictures.

python scripts/render_course.py [--out build/course] [NOTEBOOK ...]
"""

import argparse
import re
import shutil
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbconvert import HTMLExporter
from traitlets.config import Config

ROOT = Path(__file__).parents[1]
COURSE = ROOT / "notebooks"
_WIDGET = "application/vnd.jupyter.widget-view+json"
_STYLE = "<style>main { max-width: 70em; margin: auto } details > * { margin-bottom: 1em }</style>"


def render(source: Path, page: Path) -> None:
    notebook = nbformat.read(source, as_version=4)
    encrypted = Config({"KernelManager": {"transport_encryption": "auto"}})  # Or each kernel warns.
    client = NotebookClient(notebook, store_widget_state=False, timeout=900, config=encrypted)
    client.execute(cwd=str(source.parent))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Controls need a kernel. Each view has a static output too.
            cell.outputs = [output for output in cell.outputs if _WIDGET not in output.get("data", {})]
        else:
            cell.source = re.sub(r"\]\(([\w./-]+)\.ipynb\)", r"](\1.html)", cell.source)
            cell.source = cell.source.replace("start_here.html", "index.html")
    config = Config({"HighlightMagicsPreprocessor": {"languages": {"%%ranks": "python"}}})
    config.TagRemovePreprocessor.remove_input_tags = {"claim"}  # A check shows only its verdict.
    exporter = HTMLExporter(config=config, exclude_input_prompt=True, exclude_output_prompt=True)
    text, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": title(source)}})
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(text.replace("</head>", f"{_STYLE}</head>", 1), encoding="utf-8")


def title(source: Path) -> str:
    cells = nbformat.read(source, as_version=4).cells
    return next(cell for cell in cells if cell.cell_type == "markdown").source.splitlines()[0].lstrip("# ")


def page_of(source: Path) -> Path:
    return source.resolve().relative_to(COURSE.resolve()).with_suffix(".html")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="files under notebooks/; by default, all")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "course")
    options = parser.parse_args()
    lessons, recipes = sorted(COURSE.glob("[0-9]*.ipynb")), sorted(COURSE.glob("recipes/*.ipynb"))
    for source in options.notebooks or lessons + recipes:
        start = time.monotonic()
        render(source, options.out / page_of(source))
        print(f"{page_of(source)}: {time.monotonic() - start:.0f} s", flush=True)
    for module in COURSE.glob("*.py"):  # The lessons link to them.
        shutil.copy(module, options.out)
    render(COURSE / "start_here.ipynb", options.out / "index.html")
    print(options.out / "index.html")


if __name__ == "__main__":
    main()
