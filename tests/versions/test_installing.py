"""Installing lorakit beside other packages, and from a wheel or a git URL outside the checkout."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]
EXTRAS = "[lab,audio,diffusion]"


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_installing_replaces_no_package():
    report = run(
        sys.executable, "-m", "pip", "install", "--dry-run", "--quiet", "--report=-", f"{ROOT}{EXTRAS}"
    )
    assert [each["metadata"]["name"] for each in json.loads(report)["install"]] == ["lorakit"]


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """A folder with lorakit's wheel, and a new virtualenv that has only torch."""
    folder = tmp_path_factory.mktemp("elsewhere")
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", f"torch=={metadata.version('torch').partition('+')[0]}")
    run(folder / "venv/bin/pip", "wheel", "--no-deps", ROOT, cwd=folder)
    return folder


# The cases share the virtualenv, so those without the extras come first. The git URL gives the last commit.
@pytest.mark.parametrize(
    ("source", "extras"), [("wheel", ""), ("git", ""), ("git", EXTRAS), ("wheel", EXTRAS)]
)
def test_demo_runs_outside_the_checkout(elsewhere, source, extras, tmp_path):
    pip, python, lorakit = (elsewhere / "venv/bin" / name for name in ("pip", "python", "lorakit"))
    # Older pips refuse a git URL with no host.
    url = next(elsewhere.glob("*.whl")).as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    run(pip, "uninstall", "--yes", "lorakit")
    run(pip, "install", f"lorakit{extras} @ {url}")
    assert str(elsewhere) in run(python, "-c", "import lorakit; print(lorakit.__file__)", cwd=tmp_path)
    installed = {each["name"] for each in json.loads(run(pip, "list", "--format=json"))}
    optional = {"av", "diffusers", "jiwer", "jupyterlab"}
    assert installed & optional == (optional if extras else set())

    printed = run(lorakit, "demo", "--out", "run", cwd=tmp_path)
    assert float(printed.partition("exact match after: ")[2].partition("%")[0]) > 80
    assert (tmp_path / "run/adapter/adapter_model.safetensors").is_file()
    run(lorakit, "lab", "--copy-only", cwd=tmp_path)
    assert (tmp_path / "lorakit-course/start_here.ipynb").is_file()
