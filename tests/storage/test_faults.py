"""Full disks, damaged files, other people's pickles and old formats."""

import json
import os
import pickle
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import toy
from torch import nn

import lorakit as lk

FIXTURES = Path(__file__).parents[1] / "fixtures"
both_forms = pytest.mark.parametrize("full", [False, True], ids=["folder", "file"])


def linear(value, outputs=64):
    model = nn.Linear(64, outputs)
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def value_in(path):
    model = linear(0)
    lk.load(path, {"model": model})
    return model.weight.unique().item()


def refused(path, message, error=lk.CheckpointError):
    model = linear(0)
    with pytest.raises(error, match=message):
        lk.load(path, {"model": model})
    return not any(parameter.any() for parameter in model.parameters())


@both_forms
def test_full_disk_is_one_error_on_all_ranks_and_keeps_the_earlier_checkpoint(two_ranks, tmp_path, full):
    def save_twice():
        old, new = (lk.parallelize(linear(value), lk.Layout(shard=2)) for value in (1, 2))
        lk.save(tmp_path / "saved", {"model": old}, full=full)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if lk.rank() == (0 if full else 1):
            resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            with pytest.raises(lk.CheckpointError) as caught:
                lk.save(tmp_path / "saved", {"model": new}, full=full)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return str(caught.value)

    first, second = two_ranks.run(save_twice)
    assert first == second and f"can't write {tmp_path / 'saved'}: File too large" in first
    assert value_in(tmp_path / "saved") == 1 and os.listdir(tmp_path) == ["saved"]


@both_forms
def test_unwritable_folder_is_an_error_on_all_ranks(two_ranks, tmp_path, full):
    def save():
        with pytest.raises(lk.CheckpointError, match="can't write"):
            lk.save(tmp_path / "file" / "saved", {"steps": 1}, full=full)

    (tmp_path / "file").touch()
    two_ranks.run(save)


@both_forms
def test_save_replaces_an_earlier_one_and_leaves_nothing_else(tmp_path, full):
    for value in (1, 2):
        lk.save(tmp_path / "saved", {"model": linear(value)}, full=full)
    assert value_in(tmp_path / "saved") == 2 and os.listdir(tmp_path) == ["saved"]


@pytest.mark.parametrize(("rename", "survivor"), [(1, 1), (2, 1), (3, 2)])
def test_process_that_dies_while_replacing_leaves_a_whole_checkpoint(ranks_of, tmp_path, rename, survivor):
    def die_at_a_rename():
        calls, real = [], Path.rename

        def rename_or_die(source, target):
            calls.extend([source] * source.is_dir())
            if len(calls) == rename:
                os._exit(1)
            real(source, target)
            if len(calls) == 2:
                os._exit(1)

        Path.rename = rename_or_die
        lk.save(tmp_path / "saved", {"model": linear(2)})

    lk.save(tmp_path / "saved", {"model": linear(1)})
    with pytest.raises(lk.RankError):
        ranks_of(1).run(die_at_a_rename)
    assert value_in(tmp_path / "saved") == survivor
    lk.save(tmp_path / "saved", {"model": linear(3)})
    assert value_in(tmp_path / "saved") == 3 and os.listdir(tmp_path) == ["saved"]


def test_folder_with_other_files_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(lk.CheckpointError, match=r"notes\.txt"):
        lk.save(tmp_path, {"steps": 1})
    assert os.listdir(tmp_path) == ["notes.txt"]


def truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def alter(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "lorakit.json"])
@pytest.mark.parametrize("damage", [truncate, alter, Path.unlink])
def test_damaged_folder_is_named_and_changes_nothing(tmp_path, name, damage):
    lk.save(tmp_path, {"model": linear(1)})
    damage(tmp_path / name)
    assert refused(tmp_path, str(tmp_path) if (name, damage) == ("lorakit.json", alter) else name)


@pytest.mark.parametrize("damage", [truncate, alter, Path.unlink])
def test_damaged_file_is_named_and_changes_nothing(tmp_path, damage):
    lk.save(tmp_path / "saved.pt", {"model": linear(1)}, full=True)
    damage(tmp_path / "saved.pt")
    assert refused(tmp_path / "saved.pt", r"saved\.pt")


def test_damage_to_one_ranks_file_stops_all_ranks(two_ranks, tmp_path):
    two_ranks.run(lambda: lk.save(tmp_path, {"model": lk.parallelize(linear(1), lk.Layout(shard=2))}))
    alter(tmp_path / "__1_0.distcp")
    assert all(two_ranks.run(refused, tmp_path, "altered: __1_0.distcp"))


def test_model_that_does_not_fit_stays_as_it_was(tmp_path):
    lk.save(tmp_path, {"model": nn.Sequential(linear(1), linear(1, outputs=3))})
    model = nn.Sequential(linear(0), linear(0))
    with pytest.raises(lk.CheckpointError, match=r"model.1.weight has shape \(3, 64\)"):
        lk.load(tmp_path, {"model": model})
    with pytest.raises(lk.CheckpointError, match=r"has 1.weight, 1.bias, which model lacks"):
        lk.load(tmp_path, {"model": model[:1]})
    assert not model[0].weight.any()


def test_object_that_refuses_its_state_leaves_the_model_as_it_was(tmp_path):
    class Picky:
        def state_dict(self):
            return {"version": 1}

        def load_state_dict(self, state):
            raise ValueError("too old")

    lk.save(tmp_path, {"model": linear(1), "picky": Picky()})
    model = linear(0)
    with pytest.raises(ValueError, match="too old"):
        lk.load(tmp_path, {"model": model, "picky": Picky()})
    assert not model.weight.any()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("place", ["metadata", "value", "file"])
def test_no_code_runs_from_a_checkpoint(tmp_path, place):
    path, state = tmp_path / "saved", {"model": linear(1).state_dict(), "x": MakesAFolder(tmp_path / "ran")}
    if place == "file":
        torch.save(state, path)
    else:
        dcp.save(state, checkpoint_id=path)
    if place == "metadata":
        (path / ".metadata").write_bytes(pickle.dumps(state["x"]))
    assert refused(path, "runs no code")
    with pytest.raises(lk.CheckpointError, match="runs no code"):
        lk.consolidate(path, tmp_path / "file.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_folder_that_torch_wrote_loads(tmp_path):
    dcp.save({"model": linear(1).state_dict(), "steps": 3}, checkpoint_id=tmp_path)
    assert value_in(tmp_path) == 1 and lk.load(tmp_path, {}) == {"steps": 3}


def test_what_could_not_be_loaded_is_refused_at_the_save(two_ranks, tmp_path):
    def save_unevenly():
        with pytest.raises(lk.ConfigError, match="only some ranks have steps"):
            lk.save(tmp_path / "saved", {"steps": 1} if lk.rank() else {})

    two_ranks.run(save_unevenly)
    with pytest.raises(lk.CheckpointError, match=r"can't save config\.out"):
        lk.save(tmp_path / "saved", {"config": {"out": tmp_path}})
    with pytest.raises(lk.ConfigError, match="Nearest: model"):
        lk.save(tmp_path / "saved", {"model": linear(1)}, filter={"modle": lambda *_: True})
    with pytest.raises(lk.ConfigError, match="dict with string keys"):
        lk.save(tmp_path / "saved", linear(1))
    assert not os.listdir(tmp_path)


def test_newer_format_is_refused(tmp_path):
    lk.save(tmp_path / "folder", {"model": linear(1)})
    (tmp_path / "folder" / "lorakit.json").write_text(json.dumps({"format": 2}))
    torch.save({"lorakit_checkpoint": {"format": 2}}, tmp_path / "file")
    assert refused(tmp_path / "folder", "format 2.*Upgrade") and refused(
        tmp_path / "file", "format 2.*Upgrade"
    )


@pytest.mark.parametrize("name", ["checkpoint-v1", "checkpoint-v1.pt"])
def test_checkpoint_of_format_1_still_opens(name):
    # Saved on Layout(shard=2), after one SGD step at 0.5 with momentum from weights of 2 and gradients of 1.
    model = nn.Linear(2, 3, bias=False)
    optimizer, ema = torch.optim.SGD(model.parameters()), lk.EMA(model, 0.5)
    assert lk.load(FIXTURES / name, {"model": model, "optimizer": optimizer, "ema": ema}) == {"steps": 1}
    found = [model.weight.detach(), optimizer.state[model.weight]["momentum_buffer"], ema.shadow["weight"]]
    toy.assert_equal(found, [torch.full((3, 2), value) for value in (1.5, 1.0, 1.75)])
