"""Run the lessons and recipes, and write them as HTML with their pictures.

python scripts/render_course.py [--out build/course] [NOTEBOOK ...]
"""

import argparse
import html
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
_INDEX = """<!doctype html>
<meta charset="utf-8">
<title>The lorakit course</title>
<body style="font: 16px/1.7 sans-serif; max-width: 40em; margin: 3em auto">
<h1>The lorakit course</h1>
<h2>Lessons</h2><ol start="0">{lessons}</ol>
<h2>Recipes</h2><ul>{recipes}</ul>
"""


def render(source: Path, page: Path) -> None:
    notebook = nbformat.read(source, as_version=4)
    encrypted = Config({"KernelManager": {"transport_encryption": "auto"}})  # Or each kernel warns.
    client = NotebookClient(notebook, store_widget_state=False, timeout=900, config=encrypted)
    client.execute(cwd=str(source.parent))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Controls need a kernel. Each view's picture is an output of its own.
            cell.outputs = [output for output in cell.outputs if _WIDGET not in output.get("data", {})]
        else:
            cell.source = re.sub(r"\]\(([\w./-]+)\.ipynb\)", r"](\1.html)", cell.source)
    config = Config({"HighlightMagicsPreprocessor": {"languages": {"%%ranks": "python"}}})
    exporter = HTMLExporter(config=config, exclude_input_prompt=True, exclude_output_prompt=True)
    text, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": title(source)}})
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(text.replace("</head>", f"{_STYLE}</head>", 1), encoding="utf-8")


def title(source: Path) -> str:
    cells = nbformat.read(source, as_version=4).cells
    return next(cell for cell in cells if cell.cell_type == "markdown").source.splitlines()[0].lstrip("# ")


def page_of(source: Path) -> Path:
    return source.resolve().relative_to(COURSE.resolve()).with_suffix(".html")


def links(sources: list[Path], out: Path) -> str:
    rendered = [source for source in sources if (out / page_of(source)).exists()]
    return "".join(f'<li><a href="{page_of(s)}">{html.escape(title(s))}</a>' for s in rendered)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="files under notebooks/; by default, all")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "course")
    options = parser.parse_args()
    lessons, recipes = sorted(COURSE.glob("*.ipynb")), sorted(COURSE.glob("recipes/*.ipynb"))
    for source in options.notebooks or lessons + recipes:
        start = time.monotonic()
        render(source, options.out / page_of(source))
        print(f"{page_of(source)}: {time.monotonic() - start:.0f} s", flush=True)
    for module in COURSE.glob("*.py"):  # The lessons link to them.
        shutil.copy(module, options.out)
    index = _INDEX.format(lessons=links(lessons, options.out), recipes=links(recipes, options.out))
    (options.out / "index.html").write_text(index, encoding="utf-8")
    print(options.out / "index.html")


if __name__ == "__main__":
    main()
