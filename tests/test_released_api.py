"""A call or a flag that a release took is taken by every later one. Run this file to record new ones."""

import inspect
import json
from pathlib import Path

import lorakit as lk
from lorakit import cli

RELEASED = Path(__file__).parent / "fixtures/released-api.json"
MEMBERS = {
    "Data": "rows preview",
    "EMA": "update apply store copy_to restore weights state_dict load_state_dict save load",
    "Experiment": "replace save load",
    "GradScaler": "scale unscale_ step update get_scale state_dict load_state_dict",
    "Layout": "mesh data_rank data_size",
    "Ranks": "run submit pids where restart close",
    "Run": "path status metrics evals wait stop adapter model evaluate generate predict export report "
    "shards gradients drift timeline memory ema_widths",
}
MADE_BY_LORAKIT = {"Parity"}


def arguments(thing):
    """Each argument as its place if it has one, and `=` if it may be left out."""
    if not inspect.isfunction(thing.__init__ if inspect.isclass(thing) else thing):
        return {}
    found = {}
    for place, each in enumerate(inspect.signature(thing).parameters.values()):
        required = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        found[each.name] = f"{place if each.kind < each.KEYWORD_ONLY else ''}{'' if required else '='}"
    return found


def flags(parser):
    places = [action.dest for action in parser._actions if not action.option_strings]
    return {
        flag: f"{places.index(flag) if flag in places else ''}{'' if action.required else '='}"
        for action in parser._actions
        for flag in action.option_strings or [action.dest]
    }


def offered():
    api = {name: {} if name in MADE_BY_LORAKIT else arguments(getattr(lk, name)) for name in lk.__all__}
    for owner, members in MEMBERS.items():
        api |= {f"{owner}.{name}": arguments(getattr(getattr(lk, owner), name)) for name in members.split()}
    commands = cli._parser()._subparsers._group_actions[0].choices
    return api | {f"lorakit {name}": flags(parser) for name, parser in commands.items()}


def test_every_released_call_and_flag_is_still_taken():
    now = offered()
    for name, before in json.loads(RELEASED.read_text()).items():
        assert before.items() <= now[name].items(), name
        assert all(now[name][added].endswith("=") for added in now[name].keys() - before.keys()), name


if __name__ == "__main__":
    if RELEASED.exists():
        test_every_released_call_and_flag_is_still_taken()
    lines = (f"  {json.dumps(name)}: {json.dumps(taken)}" for name, taken in offered().items())
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
