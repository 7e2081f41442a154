import weakref

import pytest
import torch
import toy
import transformers
from safetensors.torch import save_file
from torch import nn

import lorakit as lk

TOKENS = torch.tensor([[1, 5, 2, 9]])


def llama():
    sizes = {"vocab_size": 13, "hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def empty(build=toy.Toy, **options):
    with lk.empty_model(**options):
        return build()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_empty_model_is_meta_and_restores_the_default_dtype(dtype):
    assert {(p.is_meta, p.dtype) for p in empty(dtype=dtype).parameters()} == {(True, dtype)}
    with pytest.raises(ZeroDivisionError):
        empty(lambda: 1 / 0, dtype=dtype)
    assert torch.get_default_dtype() == torch.float32
    assert not nn.Linear(1, 1).weight.is_meta


def test_base_only_source_fills_an_injected_meta_model():
    source, model = toy.seeded().state_dict(), empty()
    lk.inject(model, lk.LoRA(targets=["up"]))
    report = lk.load_weights(model, source)
    assert (report.missing, report.unexpected) == ([], [])
    state = model.state_dict()
    toy.assert_equal({name: value for name, value in state.items() if "lora_" not in name}, dict(source))
    assert state["layers.0.up.lora_A"].all() and not state["layers.0.up.lora_B"].any()
    held = [v for module in model.modules() for v in vars(module).values() if isinstance(v, torch.Tensor)]
    assert not held


@pytest.mark.parametrize("rename", [{r"\.up\.0\.": ".up."}, lambda name: name.replace(".up.0.", ".up.")])
def test_rename_comes_first_and_source_names_maps_back(rename):
    source = {name.replace(".up.", ".up.0."): value for name, value in toy.seeded().state_dict().items()}
    model = empty()
    lk.inject(model, lk.LoRA(targets=["up"]))
    report = lk.load_weights(model, source | {"extra": torch.ones(1)}, rename=rename)
    assert report.source_names["layers.1.up.weight"] == "layers.1.up.0.weight"
    assert report.unexpected == ["extra"]
    assert torch.equal(model.layers[1].up.weight, source["layers.1.up.0.weight"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_iterator_is_read_a_tensor_at_a_time_and_cast(dtype):
    source, earlier = toy.seeded().state_dict(), []

    def remembered(tensor):
        earlier.append(weakref.ref(tensor))
        return tensor

    def stream():
        for name, value in source.items():
            assert all(reference() is None for reference in earlier)
            yield name, remembered(value.clone())

    model = empty(dtype=dtype)
    lk.load_weights(model, stream())
    toy.assert_equal(dict(model.state_dict()), {name: value.to(dtype) for name, value in source.items()})


def test_missing_weight_is_an_error_or_is_initialised():
    source = {name: value for name, value in toy.seeded().state_dict().items() if name != "head.bias"}
    model = empty()
    with pytest.raises(KeyError, match=r"head\.bias"):
        lk.load_weights(model, source)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert lk.load_weights(model, source, strict=False).missing == ["head.bias"]
    assert torch.equal(model.head.weight, source["head.weight"])
    assert 0 < model.head.bias.abs().max() <= 8**-0.5


def test_bad_sources_are_named(tmp_path):
    with pytest.raises(lk.ConfigError, match="doesn't exist"):
        lk.load_weights(empty(), tmp_path / "absent.safetensors")
    with pytest.raises(lk.CheckpointError, match=r"is \(11, 9\) in the weights but \(11, 8\)"):
        lk.load_weights(empty(), toy.seeded(width=9).state_dict())
    file = tmp_path / "cut.safetensors"
    save_file(toy.seeded().state_dict(), file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(lk.CheckpointError, match=r"cut\.safetensors"):
        lk.load_weights(empty(), file)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.register_buffer("frequencies", torch.tensor([1.0, 0.01]), persistent=False)
        self.alias = self.frequencies


def test_non_persistent_buffer_and_its_alias_survive_or_are_named():
    model = empty(Rotary)
    lk.load_weights(model, Rotary().state_dict())
    assert model.alias is model.frequencies
    assert torch.equal(model.frequencies, torch.tensor([1.0, 0.01]))
    with torch.device("meta"):
        model = Rotary()
    with pytest.raises(lk.ConfigError, match="buffer frequencies"):
        lk.load_weights(model, Rotary().state_dict())


@pytest.mark.parametrize("context", [lk.empty_model, lambda: torch.device("meta")])
def test_sharded_files_stream_into_a_sharded_tied_llama(context, two_ranks, tmp_path):
    original = toy.seeded(llama)
    original.save_pretrained(tmp_path, max_shard_size="5KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    def job():
        with context():
            model = llama()
        if context is not lk.empty_model and transformers.__version__.startswith("5.0."):
            model.tie_weights()  # That version ties nothing in a model that is built on the meta device.
        lk.parallelize(model, lk.Layout(shard=2))
        lk.load_weights(model, tmp_path)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        return model.model.rotary_emb.inv_freq, model(TOKENS).logits.detach()

    for frequencies, logits in two_ranks.run(job):
        assert torch.equal(frequencies, original.model.rotary_emb.inv_freq)
        toy.assert_matches(logits, original(TOKENS).logits)


def test_checkpoint_of_the_bare_model_with_legacy_names_loads():
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, vocab_size=13)
    bare = transformers.BertModel(config)
    source = {name.replace("LayerNorm.weight", "LayerNorm.gamma"): v for name, v in bare.state_dict().items()}
    model = empty(lambda: transformers.BertForSequenceClassification(config))
    report = lk.load_weights(model, source, strict=False)
    assert (report.missing, report.unexpected) == (["classifier.weight", "classifier.bias"], [])
    toy.assert_equal(model.bert.state_dict(), bare.state_dict())


@pytest.mark.parametrize("build", [toy.Toy, llama])
def test_init_weights_gives_one_model_under_every_layout(build, ranks_of):
    def job(layout, seed=3):
        model = empty(build)
        lk.inject(model, lk.LoRA(dora=True))
        lk.init_weights(lk.parallelize(model, layout), seed=seed)
        return {name: toy.whole(value) for name, value in model.state_dict().items()}

    expected, other = job(lk.Layout()), job(lk.Layout(), seed=4)
    assert all(
        not torch.equal(v, other[n]) and v.std() > 0.01
        for n, v in expected.items()
        if n.endswith(("up.weight", "up_proj.weight"))
    )
    plan = toy.PLAN if build is toy.Toy else None
    for layout in [
        lk.Layout(replicate=2),
        lk.Layout(shard=3),
        lk.Layout(shard=2, tensor=2, tensor_plan=plan),
    ]:
        for state in ranks_of(layout.ranks).run(job, layout):
            toy.assert_equal(state, expected)


def test_dora_follows_weights_that_are_loaded_after_it():
    source, model = toy.seeded(), toy.Toy()
    lk.inject(model, lk.LoRA(dora=True))
    lk.load_weights(model, source.state_dict())
    toy.assert_matches(model(TOKENS), source(TOKENS))


def test_recurrent_layer_loads_from_meta():
    source, model, x = nn.GRU(2, 3), empty(lambda: nn.GRU(2, 3)), torch.ones(4, 2)
    lk.load_weights(model, source.state_dict())
    toy.assert_equal(model(x), source(x))


def test_modules_own_initialiser_with_no_argument_is_used():
    class Own(nn.Linear):
        def _init_weights(self):
            nn.init.ones_(self.weight)

    model = empty(lambda: Own(2, 2))
    lk.init_weights(model)
    assert (model.weight == 1).all()


def test_whole_checkpoint_in_place_of_weights_is_named():
    with pytest.raises(lk.CheckpointError, match="'model' is a OrderedDict, not a tensor"):
        lk.load_weights(empty(), {"model": toy.Toy().state_dict()})


def test_buffer_that_comes_out_narrow_gets_a_warning():
    with pytest.warns(UserWarning, match="frequencies were computed in torch.bfloat16"):
        empty(Rotary, dtype=torch.bfloat16)


def test_tied_weights_that_differ_in_the_source_are_untied_or_named():
    source = toy.seeded(llama).state_dict()
    source["lm_head.weight"] = source["lm_head.weight"] + 1
    model = empty(llama)
    lk.load_weights(model, source)
    toy.assert_equal(dict(model.state_dict()), dict(source))
    with pytest.raises(lk.CheckpointError, match="one tensor in the model, but differ"):
        lk.load_weights(lk.parallelize(empty(llama), lk.Layout()), source)
