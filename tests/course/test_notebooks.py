"""The form of the lessons. `pytest --nbmake notebooks/` runs them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from real_kernel import Kernel

import lorakit as lk

ROOT = Path(__file__).parents[2]
COURSE = ROOT / "notebooks"
LESSONS = sorted(COURSE.glob("[0-9]*.ipynb"))
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)


def cells(notebook, kind):
    return [cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == kind]


def sources(notebook, kind):
    return ["".join(cell["source"]) for cell in cells(notebook, kind)]


def test_notebooks_are_committed_without_outputs():
    notebooks = [*LESSONS, *COURSE.glob("recipes/*.ipynb")]
    run = [
        n.name for n in notebooks for cell in cells(n, "code") if cell["outputs"] or cell["execution_count"]
    ]
    assert len(LESSONS) == 17 and not run


@each_lesson
def test_lesson_asks_predicts_asserts_and_leads_on(lesson):
    text, code = "\n".join(sources(lesson, "markdown")), sources(lesson, "code")
    assert re.match(r"# .*\n\n\*\*.*\?\*\*", text) and "**Predict:**" in text
    assert all(part in text for part in ("In this lesson you", "<details>", "## Recap", "## Further reading"))
    assert f"]({lesson.name})" in (COURSE / "start_here.ipynb").read_text()
    claims = [cell for cell in cells(lesson, "code") if "course.claim(" in "".join(cell["source"])]
    assert claims and all(cell["metadata"]["jupyter"]["source_hidden"] for cell in claims)
    assert not [cell for cell in code if re.search(r"^(assert |torch.testing)", cell, re.MULTILINE)]
    assert max(len(cell.splitlines()) for cell in code) <= 15
    following = [later.name for later in LESSONS if later > lesson][:1]
    assert re.findall(r"Next: \[.*\]\((.*)\)", text) == following


def test_lessons_use_only_the_public_api():
    code = [cell for lesson in LESSONS for cell in sources(lesson, "code")]
    code = "\n".join(code + [module.read_text() for module in COURSE.glob("*.py")])
    assert set(re.findall(r"\blk\.(\w+)", code)) <= set(lk.__all__)
    assert not re.findall(r"(?:from|import) lorakit[. ](?!as lk)", code)


def test_rank_cells_pass_ruff(tmp_path):
    # ruff skips a cell that starts with a magic which it doesn't know.
    for lesson in LESSONS:
        for number, cell in enumerate(sources(lesson, "code")):
            if cell.startswith("%%ranks"):
                (tmp_path / f"{lesson.stem}_{number}.py").write_text(cell.partition("\n")[2] + "\n")
    options = ["--no-cache", "--config", ROOT / "pyproject.toml", tmp_path]
    for command in (["format", "--diff"], ["check", "--ignore", "F821,I001"]):  # Names come from other cells.
        done = subprocess.run(
            [sys.executable, "-m", "ruff", *command, *options], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_plain_decoder_is_the_bundled_llama():
    import tiny
    import transformers

    tokens, _ = tiny.dates()[:4]
    llama = transformers.AutoModelForCausalLM.from_pretrained(tiny.WEIGHTS)
    torch.testing.assert_close(tiny.build(lora=None)(tokens), llama(tokens).logits, rtol=1e-4, atol=1e-4)


def test_failed_claim_fails_a_test_and_only_tells_a_reader(monkeypatch, capsys):
    import course

    with pytest.raises(AssertionError), course.claim("two is less than one"):
        assert 2 < 1
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    with course.claim("two is less than one", "two"):
        assert 2 < 1
    assert "Expected: two is less than one.\nGot:\ntwo" in capsys.readouterr().out


def test_passed_claim_says_so(capsys):
    import course

    with course.claim("one is less than two"):
        assert 1 < 2
    assert re.fullmatch("✓ .*one is less than two.\n", capsys.readouterr().out)


def test_progress_counts_the_items(capsys):
    import course

    assert list(course.progress(iter("ab"), "Reading")) == ["a", "b"]
    assert "Reading (2 of 2)" in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize(
    ("lesson", "old", "new", "differs"),
    [
        (LESSONS[7], "ema=0.9,", "ema=0.99,", "the live weights lead"),
        (LESSONS[9], "fit(wrapped.module", "fit(wrapped", "first suspect"),
    ],
    ids=["a slower average", "a fixed bug"],
)
def test_reader_who_changes_a_lesson_gets_its_pictures_and_a_note(lesson, old, new, differs):
    code = sources(lesson, "code")
    with Kernel(cwd=COURSE) as kernel:
        # The first cell is run again after each of the others.
        shown = [kernel.run(cell).text for each in code for cell in (each.replace(old, new), code[0])]
    assert any("Your result differs" in text and differs in text for text in shown)


@pytest.mark.full
@each_lesson
def test_lesson_runs_twice_in_one_kernel_and_leaves_nothing(lesson, tmp_path_factory):
    course, temporary = tmp_path_factory.mktemp("course"), tmp_path_factory.mktemp("t")
    for module in COURSE.glob("*.py"):
        shutil.copy(module, course)
    before = set(course.iterdir())
    with Kernel(cwd=course, env={"TMPDIR": str(temporary), "PYTHONDONTWRITEBYTECODE": "1"}) as kernel:
        for cell in 2 * sources(lesson, "code"):
            assert "Your result differs" not in kernel.run(cell).text
    assert set(course.iterdir()) == before
    # torch makes an empty cache folder when it is imported.
    assert [path for path in temporary.rglob("*") if not path.name.startswith("torchinductor_")] == []


@pytest.mark.full
def test_quickstarts_peft_code_loads_its_adapter():
    [loading] = re.findall(r"```python\n(.*?)```", "\n".join(sources(LESSONS[0], "markdown")), re.DOTALL)
    with Kernel(cwd=COURSE) as kernel:
        for cell in [*sources(LESSONS[0], "code"), loading]:
            kernel.run(cell)
        assert kernel.value("tiny.logprob(model, prompt, '1988-05-03')") > -2


@pytest.mark.full
def test_rendered_lesson_has_its_pictures_and_folded_solution(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "scripts/render_course.py", "--out", tmp_path, LESSONS[1]], check=True
    )
    page = (tmp_path / f"{LESSONS[1].stem}.html").read_text()
    assert (
        page.count('src="data:image/png') == 3 and "<details>" in page and f"{LESSONS[2].stem}.html" in page
    )
    assert f"{LESSONS[1].stem}.html" in (tmp_path / "index.html").read_text()
