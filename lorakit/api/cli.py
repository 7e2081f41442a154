"""The `lorakit` command."""

import argparse
import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import lorakit as lk
from lorakit.files import ROOT, writing

_LAB_FLAGS = ("port", "ip", "browser", "config")
_START_LINK = "--LabApp.default_url=/lab/tree/start_here.ipynb"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    if unknown and options.command is not _lab:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    options.flags = unknown
    try:
        options.command(options)
    except lk.LorakitError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            from lorakit.parallel.process import note_failure

            note_failure()
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _demo(options: argparse.Namespace) -> None:
    from lorakit.api.check import demo

    demo(options.out)


def _check(options: argparse.Namespace) -> None:
    from lorakit.api.check import check_machine

    if not check_machine(options.device):
        raise lk.LorakitError("something on this machine doesn't work: see the table.")


def _lab(options: argparse.Namespace) -> None:
    if not options.copy_only and importlib.util.find_spec("jupyterlab") is None:
        raise lk.ConfigError(
            "JupyterLab isn't installed. Install lorakit's `lab` extra: pip install jupyterlab"
        )
    course, folder = ROOT / "notebooks", Path(options.folder).expanduser()
    files = [file for pattern in ("*.ipynb", "*.py", "recipes/*.ipynb") for file in course.glob(pattern)]
    new = [file for file in files if not os.path.lexists(folder / file.relative_to(course))]
    with writing(folder):
        for file in new:
            (folder / file.relative_to(course)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / file.relative_to(course))
    print(
        f"The course is in {folder}: {len(new)} files copied, {len(files) - len(new)} of yours kept.",
        flush=True,
    )
    if not options.copy_only:
        as_root = ["--allow-root"] if os.geteuid() == 0 else []
        values = [f"--{flag}={value}" for flag in _LAB_FLAGS if (value := getattr(options, flag)) is not None]
        start = str(folder / "start_here.ipynb")
        # JupyterLab opens `start` in a browser, but the links that it prints lead to its default URL.
        link = [] if any("default_url" in flag for flag in options.flags) else [_START_LINK]
        command = [sys.executable, "-m", "jupyterlab", start, *link, *as_root, *values, *options.flags]
        os.execv(sys.executable, command)


def _train(options: argparse.Namespace) -> None:
    experiment = lk.Experiment.load(options.experiment)
    run = lk.train(
        experiment, options.out, device=options.device, resume=options.resume, overwrite=options.overwrite
    )
    if lk.rank() == 0:
        print(f"The run in {run.path} is {run.status}.")


def _report(options: argparse.Namespace) -> None:
    run = lk.Run(options.run)
    print(run.report(options.out or run.path / "report.html"))


def _export(options: argparse.Namespace) -> None:
    experiment = lk.Experiment.load(options.experiment) if options.experiment else None
    weights = options.weights if options.sigma_rel is None else lk.PostHoc(options.sigma_rel)
    run = lk.Run(options.run, experiment=experiment)
    if options.step is not None:
        run = run.at(int(options.step) if options.step.isdecimal() else options.step)
    chosen = {name: getattr(options, name) for name in ("format", "merge", "dtype", "rank")}
    print(run.export(options.folder, weights, **chosen))


def _consolidate(options: argparse.Namespace) -> None:
    lk.consolidate(options.checkpoint, options.file)
    print(options.file)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lorakit", description="Distributed LoRA experiments.")
    parser.add_argument("--version", action="version", version=f"lorakit {lk.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: object, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(command=function)
        return added

    demo = command("demo", _demo, "adapt the bundled model on 2 FSDP2 ranks, with no network or GPU")
    demo.add_argument("--out", help="the run's folder (default: a new one under runs/)")

    check = command("check", _check, "try this machine's devices, and say what works")
    check.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")

    lab = command("lab", _lab, "copy the course to a folder, keeping your edits, and open it")
    lab.epilog = "Other flags, such as --no-browser, go to JupyterLab."
    for flag in _LAB_FLAGS:  # Known here, or a value after a space would be taken for the folder.
        lab.add_argument(f"--{flag}", help="for JupyterLab")
    lab.add_argument("folder", nargs="?", default="lorakit-course", help="default: %(default)s")
    lab.add_argument("--copy-only", action="store_true", help="don't start JupyterLab")

    train = command("train", _train, "train an experiment, here or under torchrun")
    train.add_argument("experiment", metavar="EXPERIMENT.toml")
    train.add_argument("--out", help="the run's folder (default: a new one under runs/)")
    train.add_argument(
        "--resume", action="store_true", help="go on from the last checkpoint, if there is one"
    )
    train.add_argument("--overwrite", action="store_true", help="replace the run in the folder")
    train.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")

    report = command("report", _report, "write a run's views as one HTML file")
    report.add_argument("run", metavar="RUN")
    report.add_argument("--out", help="the file (default: RUN/report.html)")

    export = command("export", _export, "write a run's adapter, or a whole model")
    export.add_argument("run", metavar="RUN")
    export.add_argument("folder", metavar="DIR")
    which = export.add_mutually_exclusive_group()
    which.add_argument("--weights", choices=("live", "ema", "start", "base"), default="live")
    which.add_argument("--sigma-rel", type=float, help="export the post-hoc EMA of this width")
    export.add_argument("--format", choices=("peft", "kohya", "comfyui"), default="peft")
    export.add_argument("--merge", action="store_true", help="fold the adapter into the base")
    export.add_argument("--step", help="a saved step, or best (default: the last)")
    export.add_argument("--dtype", choices=("base", "fp32", "bf16", "fp16"), help="of a whole model")
    export.add_argument("--rank", type=int, help="keep this many of each update's singular values")
    export.add_argument("--experiment", help="the TOML file, if the model is built by a function")

    consolidate = command("consolidate", _consolidate, "turn a sharded checkpoint of lk.save into one file")
    consolidate.add_argument("checkpoint", metavar="CHECKPOINT")
    consolidate.add_argument("file", metavar="FILE")
    return parser
