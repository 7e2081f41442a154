"""The manual's examples run, and it covers every public name."""

import ast
import inspect
import re
from pathlib import Path

import pytest
from real_kernel import Kernel
from tiers import only_in_full

import lorakit as lk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def kernel():
    with Kernel(env={"CUDA_VISIBLE_DEVICES": ""}) as running:
        yield running


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [PAGES[0], *only_in_full(*filter(examples, PAGES[1:]))],
    ids=lambda page: page.name,
)
def test_examples_run(page, kernel, tmp_path):
    kernel.run(f"%reset -f\nimport os; os.chdir({str(tmp_path)!r}); del os")
    for example in examples(page):
        cell = kernel.run(example, check=False)
        assert cell.error is None, f"{example}\n{cell.text}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def has_docstring(thing):
    """By its source: a dataclass with none gets its signature as `__doc__`."""
    return bool(ast.get_docstring(ast.parse(inspect.getsource(inspect.unwrap(thing))).body[0]))


def test_every_public_name_has_a_docstring_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in lk.__all__ if not has_docstring(getattr(lk, name))] == []
    assert [name for name in lk.__all__ if not re.search(rf"`{name}\b", reference)] == []
