"""A call or a flag that a release took is taken by every later one, with the same default.

Run this file to record new ones.
"""

import dataclasses
import inspect
import json
from pathlib import Path

import lorakit as lk
from lorakit.api import cli

RELEASED = Path(__file__).parent / "fixtures/released-api.json"
DEFAULTS = Path(__file__).parent / "fixtures/released-defaults.json"
MEMBERS = {
    "Data": "rows preview",
    "EMA": "update apply store copy_to restore weights state_dict load_state_dict save load",
    "Experiment": "replace save load",
    "GradScaler": "scale unscale_ step update get_scale state_dict load_state_dict",
    "Layout": "mesh data_rank data_size",
    "Ranks": "run submit pids where restart close",
    "Run": "path status metrics evals wait stop adapter model evaluate generate predict export report "
    "shards gradients drift timeline memory ema_widths samples checkpoints at updates dashboard push_to_hub "
    "replay",
    "Trainer": "train step sample logprobs evaluate generate predict save rewind close",
}
MADE_BY_LORAKIT = {"Parity"}
#: Defaults that changed on purpose. CHANGELOG.md has the upgrade step for each.
CHANGED_DEFAULTS = {"LoRA": {"experts": "None"}}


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


def defaults(thing):
    if not arguments(thing):
        return {}
    parameters = inspect.signature(thing).parameters.values()
    found = {each.name: each.default for each in parameters if each.default is not each.empty}
    for field in dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ():
        if field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
    return {name: spelled(value) for name, value in found.items()}


def spelled(value):
    if dataclasses.is_dataclass(value):  # LoRA() may gain fields, and has its own defaults held.
        return f"{type(value).__name__}()" if value == type(value)() else repr(value)
    return repr(value)


def flag_defaults(parser):
    return {action.dest: repr(action.default) for action in parser._actions if not action.required}


def offered(of_call=arguments, of_command=flags):
    api = {name: {} if name in MADE_BY_LORAKIT else of_call(getattr(lk, name)) for name in lk.__all__}
    for owner, members in MEMBERS.items():
        api |= {f"{owner}.{name}": of_call(getattr(getattr(lk, owner), name)) for name in members.split()}
    commands = cli._parser()._subparsers._group_actions[0].choices
    return api | {f"lorakit {name}": of_command(parser) for name, parser in commands.items()}


def test_every_released_call_and_flag_is_still_taken():
    now = offered()
    for name, before in json.loads(RELEASED.read_text()).items():
        assert before.items() <= now[name].items(), name
        assert all(now[name][added].endswith("=") for added in now[name].keys() - before.keys()), name


def test_every_released_default_is_still_the_same():
    now = offered(defaults, flag_defaults)
    for name, before in json.loads(DEFAULTS.read_text()).items():
        assert {argument: now[name].get(argument) for argument in before} == before | CHANGED_DEFAULTS.get(
            name, {}
        ), name


def write(file, api):
    lines = (f"  {json.dumps(name)}: {json.dumps(taken)}" for name, taken in api.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    test_every_released_call_and_flag_is_still_taken()
    test_every_released_default_is_still_the_same()
    write(RELEASED, offered())
    # A default that has changed on purpose stays recorded as it was released.
    before = json.loads(DEFAULTS.read_text())
    write(
        DEFAULTS, {name: now | before.get(name, {}) for name, now in offered(defaults, flag_defaults).items()}
    )
