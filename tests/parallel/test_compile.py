"""`compile=True` gives the eager results, with one graph for all blocks, lengths and kinds of step."""

import copy
import warnings
from itertools import groupby

import numpy as np
import pytest
import torch
import toy
from counted_graphs import backend, count_from_now_on, counting, faulty_backend, stop_counting
from functorch.compile import aot_function
from packed_families import (
    TASK,
    branching_rows,
    enable_every_fast_path,
    family_model,
    saved_bytes,
    weighted_backward,
    with_adapters,
)
from PIL import Image
from tiers import only_in_full
from tiny_models import tiny_model
from toy_experiment import stateful_experiment

import lorakit as lk
from lorakit.compat.observing import without_dropout
from lorakit.tasks.text.causal import token_logprobs

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
ROWS = [{"prompt": "ab" * (1 + n % 5), "response": "c" * (1 + n)} for n in range(16)]


@pytest.fixture
def compiled_run(ranks_of, train):
    """Trains with `compile=True`. Returns the run, and how many graphs each rank compiled."""

    def run(experiment, name="compiled", **options):
        ranks = ranks_of(experiment.layout.ranks)
        ranks.run(count_from_now_on)
        try:
            trained = train(experiment.replace(compile=True), name, **options)
        finally:
            graphs = ranks.run(stop_counting)
        return trained, graphs

    return run


def logprobs_and_gradient(model, scale):
    model.zero_grad()
    torch.manual_seed(0)
    logprobs = weighted_backward(token_logprobs(model, TASK.collate(branching_rows(scale))))
    return logprobs, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def compiled_and_eager(family, lora, *, quantize=False, recompute=False, precision="fp32", **settings):
    models = [with_adapters(model, **lora) for model in family_model(family, **settings)]
    for model, is_compiled in zip(models, (True, False), strict=True):
        if quantize:
            lk.quantize(model)
        enable_every_fast_path(model)
        lk.parallelize(model, lk.Layout(recompute=recompute), precision=precision, compile=is_compiled)
    return models


@pytest.mark.parametrize(
    "case",
    [
        (lk.Layout(shard=2), None),
        *only_in_full(
            (lk.Layout(replicate=2), None),
            (lk.Layout(tensor=2, recompute=True), None),
            (lk.Layout(shard=2, adapters="replicated", recompute=True), None),
            (lk.Layout(shard=2, tensor=2), None),
            (lk.Layout(shard=2, recompute=True, offload_activations=True), "nf4"),
            (lk.Layout(tensor=2), "nf4"),
        ),
    ],
    ids=repr,
)
def test_run_compiles_once_and_equals_the_eager_run(case, compiled_run, train, tmp_path):
    layout, quantize = case
    sizes = {"hidden_size": 128, "intermediate_size": 128} if quantize else {}  # Whole blocks for each rank.
    folder = tiny_model("llama", tmp_path / "model", num_hidden_layers=3, **sizes)
    model = lk.Pretrained(folder, quantize=quantize)
    data = lk.Data(ROWS, eval=ROWS[:4], prompt="prompt", response="response")
    settings = {"samples": 1, "sample_options": {"max_new_tokens": 2}, "optimizer": "sgd", "lr": 0.5}
    experiment = lk.Experiment(model, data, layout=layout, steps=4, batch_size=4, eval_every=2, **settings)
    (run, graphs), eager = compiled_run(experiment), train(experiment)
    assert graphs == [1] * layout.ranks
    toy.assert_matches(run.adapter(), eager.adapter(), 1e-5)
    assert list(run.evals["loss"]) == pytest.approx(list(eager.evals["loss"]), rel=1e-5)

    found, expected = (each.gradients().data.select_dtypes("number") for each in (run, eager))
    assert len(found) > 0
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=1e-3, atol=1e-6)
    found, expected = (each.timeline().data.groupby("kind")["bytes"].sum() for each in (run, eager))
    assert set(found.index) == set(expected.index)
    assert all(expected[kind] <= size <= 1.5 * expected[kind] for kind, size in found.items()), (
        found - expected
    )
    found, expected = (each.replay().events().query("kind == 'backward'") for each in (run, eager))
    # Tensor parallelism's exchanges split an eager block's backward into several events.
    found, expected = ([name for name, _ in groupby(each.module)] for each in (found, expected))
    assert found == expected and len(found) > 3


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "lora", "settings", "count"),
    [
        (
            "llama",
            {"dora": True, "dropout": 0.1},
            {"recompute": True, "quantize": True, "precision": "bf16"},
            1,
        ),
        ("gemma3_text", {}, {}, 1),
        ("gpt2", {}, {"precision": "bf16-mixed"}, 1),  # Its attention has dropout.
        ("gpt_oss", {}, {"num_hidden_layers": 2}, 2),  # It has experts, and two kinds of attention.
        ("falcon", {}, {}, 1),  # It takes padded rows.
    ],
)
def test_compiled_family_equals_the_eager_one(family, lora, settings, count):
    tolerance = 0.03 if "precision" in settings else 1e-5
    with counting() as graphs:
        models = compiled_and_eager(family, lora, **settings)
        for scale in (1, 3):
            for found, expected in zip(*(logprobs_and_gradient(each, scale) for each in models), strict=True):
                assert (found - expected).norm() <= tolerance * expected.norm()
    assert len(graphs) == count


@pytest.mark.full
def test_graph_saves_no_more_than_lean_blocks_and_no_decoded_weight():
    batch = TASK.collate(branching_rows())
    with counting():
        models = compiled_and_eager("llama", {}, quantize=True)
        compiled, eager = (saved_bytes(each, lambda m=each: token_logprobs(m, batch)) for each in models)
    assert 0.5 * eager < compiled <= eager


@pytest.mark.full
def test_inductor_gives_the_eager_results():
    models = compiled_and_eager("llama", {}, quantize=True, recompute=True, num_hidden_layers=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* can't be compiled")
        for scale, stance in [(1, "default"), (3, "fail_on_recompile")]:
            with torch.compiler.set_stance(stance):
                results = [logprobs_and_gradient(each, scale) for each in models]
            for found, expected in zip(*results, strict=True):
                assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "layout", "quantize", "count"),
    [
        ("flux", lk.Layout(shard=2), None, 2),
        ("flux", lk.Layout(replicate=2, recompute=True), "nf4", 2),
        ("sd", lk.Layout(), None, 6),
    ],
)
def test_diffusion_compiles_each_kind_of_block_once(
    name, layout, quantize, count, tiny_pipelines, compiled_run, train, tmp_path
):
    (tmp_path / "pictures").mkdir()
    for number, size in enumerate([(40, 40), (40, 90)] * 4):
        pixels = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "pictures" / f"{number}.png")
    data = lk.Data(
        tmp_path / "pictures", image="image", caption="caption", default_caption="a", resolution=32
    )
    settings = {"layout": layout, "steps": 2, "batch_size": 4, "optimizer": "sgd", "lr": 0.5}
    experiment = lk.Experiment(lk.Pretrained(tiny_pipelines(name), quantize=quantize), data, **settings)
    run, graphs = compiled_run(experiment)
    assert graphs == [count] * layout.ranks
    toy.assert_matches(run.adapter(), train(experiment).adapter(), 1e-5)


@pytest.mark.full
def test_compiled_run_with_dropout_resumes_exactly_and_may_go_on_eagerly(compiled_run, train):
    experiment = stateful_experiment(steps=4, schedule="constant", ema_snapshots=None)
    whole, _ = compiled_run(experiment, "whole")
    compiled_run(experiment.replace(steps=2), "cut")
    resumed, graphs = compiled_run(experiment, "cut", resume=True)
    assert min(graphs) >= 1
    toy.assert_equal(resumed.adapter(), whole.adapter())
    assert list(train(experiment.replace(steps=5), "cut", resume=True).metrics["step"]) == [1, 2, 3, 4, 5]


@pytest.fixture
def verified(ranks_of, tiny):
    """Verifies a compiled Llama. Returns the result, and how many graphs each rank compiled."""

    def verify(layout, compiler=backend, **settings):
        data = lk.Data(ROWS, prompt="prompt", response="response")
        experiment = lk.Experiment(tiny("llama"), data, layout=layout, batch_size=4, compile=True, **settings)
        ranks = ranks_of(layout.ranks)
        ranks.run(count_from_now_on, compiler)
        try:
            parity = lk.verify(experiment, steps=2, ranks=ranks)
        finally:
            graphs = ranks.run(stop_counting)
        return parity, graphs

    return verify


@pytest.mark.parametrize(
    "layout",
    [lk.Layout(tensor=2, recompute=True), *only_in_full(lk.Layout(shard=2), lk.Layout(replicate=2))],
    ids=repr,
)
def test_verify_passes_with_compiled_ranks(layout, verified):
    parity, graphs = verified(layout)
    assert parity.first_mismatch is None and graphs == [1, 1]


@pytest.mark.full
def test_verify_finds_a_graph_that_computes_something_else(verified):
    parity, _ = verified(lk.Layout(replicate=2), faulty_backend)
    assert parity.first_mismatch.step == 1


@pytest.mark.full
def test_verify_passes_with_inductor_on_blocks_that_call_a_dropout_of_zero(tiny, capfd):
    data = lk.Data(ROWS, prompt="prompt", response="response")
    experiment = lk.Experiment(tiny("gpt_neox"), data, layout=lk.Layout(shard=2), batch_size=4, compile=True)
    parity = lk.verify(experiment, steps=2, device="cpu")
    assert parity.first_mismatch is None and "ran with compile=True" in parity.text()
    assert "can't be compiled" not in "".join(capfd.readouterr())


@pytest.mark.filterwarnings("error:.*autograd kernel was not registered")
def test_graphs_after_verify_trace_dropout_as_before():
    def operators(p):
        found = []

        def compiler(graph, inputs):
            found.extend(str(node.target) for node in graph.graph.nodes)
            return graph

        aot_function(lambda x: torch.dropout(2 * x, p, True), compiler)(torch.ones(2, requires_grad=True))
        return found

    before = operators(0.5)
    torch.ops.aten.dropout.default._dispatch_cache.clear()  # As in a process that hasn't compiled yet.
    with without_dropout(lambda x: None):
        operators(0.0)
    assert operators(0.5) == before


def noisy_loss(model, batch):
    return model(**batch).loss * torch.rand(())


@pytest.mark.parametrize(
    "settings",
    [
        {"lora": lk.LoRA(dropout=0.1)},
        {"precision": "bf16-mixed"},
        {"loss": noisy_loss, "micro_batch_size": 1},
    ],
    ids=["dropout", "bf16", "draws"],
)
def test_verify_does_not_compile_with_random_numbers_or_in_16_bits(settings, verified):
    parity, graphs = verified(lk.Layout(shard=2), **settings)
    assert parity.first_mismatch is None and graphs == [0, 0]
    assert "weren't compiled" in parity.text()


@pytest.mark.full
def test_own_loop_compiles_unless_it_asks_for_a_cache():
    model, oracle = map(with_adapters, family_model("llama", num_hidden_layers=2))
    tokens = torch.randint(200, (2, 9), generator=torch.Generator().manual_seed(0))
    with counting() as graphs:
        lk.parallelize(model, lk.Layout(), compile=True)
        assert model(tokens, use_cache=True).past_key_values.get_seq_length() == 9
        assert torch.equal(
            *(each.generate(tokens, max_new_tokens=2, do_sample=False) for each in (model, oracle))
        )
        assert not graphs
        for each in (model, oracle):
            each(tokens, labels=tokens).loss.backward()
        assert len(graphs) == 1
    toy.assert_matches(toy.gradients(model), toy.gradients(oracle), 1e-5)


class Branching(toy.Block):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


@pytest.mark.parametrize("obstacle", ["branch", "hook"])
def test_block_that_cannot_be_one_graph_runs_eagerly_and_says_so(obstacle):
    oracle, calls = toy.seeded(), []
    for block in oracle.layers if obstacle == "branch" else ():
        block.__class__ = Branching
    model = lk.parallelize(copy.deepcopy(oracle), lk.Layout(recompute=True), compile=True)
    for block in model.layers if obstacle == "hook" else ():
        block.up.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="can't be compiled as one graph, so it runs eagerly"):
        for each in (model, oracle):
            each(torch.tensor([[1, 2, 3]])).square().sum().backward()
    toy.assert_equal(toy.gradients(model), toy.gradients(oracle))
    assert bool(calls) == (obstacle == "hook")


def test_setting_is_checked_and_comes_back_from_a_file(tmp_path):
    (tmp_path / "rows.csv").write_text("text\na\n")
    experiment = lk.Experiment("org/model", lk.Data(tmp_path / "rows.csv", text="text"), compile=True)
    experiment.save(tmp_path / "exp.toml")
    assert lk.Experiment.load(tmp_path / "exp.toml").compile is True
    with pytest.raises(lk.ConfigError, match="compile"):
        experiment.replace(compile="max-autotune")
