"""Checkpoints whose tensors transformers renames, fuses or splits, with `from_pretrained` as the oracle."""

import pytest
import toy
import transformers
from safetensors.torch import load_file
from tiny_models import tiny_model

import lorakit as lk
from lorakit.models.sources import FileTensor

EXPERTS = 12  # More than ten, so that their order isn't the alphabet's.


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tiny_model("mixtral", tmp_path_factory.mktemp("mixtral"), num_local_experts=EXPERTS)
    assert "model.layers.0.block_sparse_moe.experts.11.w1.weight" in load_file(folder / "model.safetensors")
    return folder


def empty(folder):
    with lk.empty_model():
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def theirs(folder):
    return dict(transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict())


@pytest.mark.parametrize(
    "layout", [lk.Layout(replicate=2), lk.Layout(shard=2), lk.Layout(tensor=2)], ids=["ddp", "fsdp", "tensor"]
)
def test_experts_stored_one_by_one_are_fused_in_every_layout(layout, mixtral, two_ranks):
    def job():
        model = lk.parallelize(empty(mixtral), layout)
        report = lk.load_weights(model, mixtral)
        return report.missing + report.unexpected, toy.trainables(model)

    for left_out, state in two_ranks.run(job):
        assert left_out == []
        toy.assert_equal(state, theirs(mixtral))


def test_rank_reads_only_its_own_experts_one_at_a_time(mixtral, two_ranks):
    def job():
        model, read, names = lk.parallelize(empty(mixtral), lk.Layout(shard=2)), FileTensor.read, []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(FileTensor, "read", lambda t, part: names.append(t.name) or read(t, part))
            lk.load_weights(model, mixtral)
        return {int(name.split(".")[5]) for name in names if ".experts." in name}

    # The first expert is read for its dtype and shape.
    assert two_ranks.run(job) == [set(range(6)), {0, *range(6, 12)}]


def test_iterator_may_bring_the_experts_in_any_order(mixtral):
    model = empty(mixtral)
    lk.load_weights(model, reversed(load_file(mixtral / "model.safetensors").items()))
    toy.assert_equal(dict(model.state_dict()), theirs(mixtral))


@pytest.mark.parametrize("lacking", ["3.w1", "3.w2", "11.w3"])
def test_missing_expert_is_refused_and_nothing_is_loaded(lacking, mixtral):
    model, stored = empty(mixtral), load_file(mixtral / "model.safetensors")
    del stored[f"model.layers.1.block_sparse_moe.experts.{lacking}.weight"]
    with pytest.raises(lk.CheckpointError, match=r"layers\.1\.mlp\.experts"):
        lk.load_weights(model, stored)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_diffusers_attention_loads_from_its_former_names():
    import diffusers

    def build():
        return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)

    source, former = build().state_dict(), {"to_q": "query", "to_k": "key", "to_out.0": "proj_attn"}
    stored = dict(source)
    for now, then in former.items():
        stored = {name.replace(now, then): value for name, value in stored.items()}
    with lk.empty_model():
        model = build()
    assert stored.keys() != source.keys()
    assert lk.load_weights(model, stored).unexpected == []
    toy.assert_equal(model.state_dict(), source)
