"""The sampler, with transformers' `generate` on one prompt at a time as the oracle."""

import pytest
import torch
import transformers
from causal_families import ALL
from packed_families import TASK, family_model, with_adapters
from prepared_data import prepare, with_fast_paths
from tiers import only_in_full

import lorakit as lk
from lorakit.compat import onednn
from lorakit.kernels import picking, sampler
from lorakit.kernels.packing import PACKABLE
from lorakit.kernels.picking import Answer
from lorakit.kernels.weight_copies import weight_copies
from lorakit.parallel import process
from lorakit.parallel.randomness import own_random_state

COMMON = ("llama", "mistral", "gpt2", "gpt_oss", "deepseek_v3", "gemma4_text")
#: So many tokens end an answer that they end at different times.
GREEDY = {"do_sample": False, "use_cache": True, "pad_token_id": 1, "eos_token_id": list(range(5, 30))}
PROMPTS = ["a", "a longer one", "a", "b" * 40, "a longer two"]
SAMPLING = {"temperature": 1.3, "top_k": 30, "max_new_tokens": 10, "eos_token_id": list(range(5, 40))}


def uneven_answers():
    """Prompts with a common start, one of a single token, and one with more answers than there are slots."""
    generator = torch.Generator().manual_seed(0)
    start, one, other, alone = (
        torch.randint(5, 200, (n,), generator=generator).tolist() for n in (6, 4, 9, 1)
    )
    rooms = [
        (start + one, 3),
        (start + other, 9),
        (alone, 2),
        *((one, room) for room in (1, 4, 7, 2)),
        (other, 5),
    ]
    return [Answer(prompt, room) for prompt, room in rooms]


@torch.no_grad()
def assert_as_generate(model, oracle, answers, options, slots=3):
    assert sampler.can_sample(model, answers, options)
    with weight_copies(model):
        sampler.sample_answers(model.eval(), answers, options, slots)
    # In transformers, Dory's own cache fails with a narrow window.
    options = options | {"use_cache": oracle.config.model_type != "dory"}
    for answer in answers:
        prompt, asked = (
            torch.tensor([answer.prompt]),
            {"output_logits": True, "return_dict_in_generate": True},
        )
        found = oracle.eval().generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=answer.room, **asked, **options
        )
        tokens = found.sequences[0, len(answer.prompt) :]
        assert answer.tokens == tokens.tolist()
        assert answer.finished == (answer.tokens[-1] in options["eos_token_id"])
        expected = torch.cat(found.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(answer.logprobs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", [*COMMON, *only_in_full(*sorted(PACKABLE.intersection(ALL) - {*COMMON}))])
def test_family_writes_what_generate_writes(family, monkeypatch):
    monkeypatch.setattr(onednn, "SMALLEST_WEIGHT", 0)
    model, oracle = (with_adapters(each, exclude=["out_proj"]) for each in family_model(family))
    TASK.spec.fast_paths(model)
    assert_as_generate(model, oracle, uneven_answers(), GREEDY)


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.5}, {"min_new_tokens": 3}], ids=str)
@pytest.mark.filterwarnings("ignore:Unfeasible length")
def test_options_mean_what_they_do_in_generate(options, monkeypatch):
    monkeypatch.setattr(sampler, "_PROMPT_TOKENS", 5)
    model, oracle = family_model("llama")
    TASK.spec.fast_paths(model)
    stops = {"eos_token_id": list(range(5, 150))} if "min_new_tokens" in options else {}
    assert_as_generate(model, oracle, uneven_answers(), GREEDY | options | stops)


def test_cache_grows_while_answers_are_written():
    model, oracle = family_model("llama", max_position_embeddings=256)
    TASK.spec.fast_paths(model)
    answers = [Answer([7, 8], 150), Answer([9], 4), Answer(list(range(5, 200)), 3)]
    assert_as_generate(model, oracle, answers, GREEDY | {"eos_token_id": [0]}, slots=2)


def test_each_forward_has_only_running_answers_and_each_prompt_once():
    model, seen = family_model("llama")[0], []
    TASK.spec.fast_paths(model)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0].numel()))
    answers = [*(Answer([5] * 11, room) for room in (4, 1, 1)), Answer([6] * 21, 1)]
    with torch.no_grad():
        sampler.sample_answers(model, answers, GREEDY | {"eos_token_id": None}, slots=2)
    assert seen == [10 + 2, 2, 20 + 2, 1]


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.5, "top_k": 7}, {"top_k": 9, "top_p": 0.6}, {"top_p": 0.0}, {"min_p": 0.2}]
    + [{"top_k": 0, "top_p": share, "min_p": 1e-4} for share in (0.3, 0.99, 1)],
    ids=str,
)
def test_weights_are_those_of_transformers(options):
    scores = expected = 2 * torch.randn(
        4, 3000, generator=torch.Generator().manual_seed(0), dtype=torch.float64
    )
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, kind in warpers.items():
        if (value := ({"top_k": 50} | options).get(name)) is not None and (value or name != "top_k"):
            expected = getattr(transformers, f"{kind}LogitsWarper")(value)(None, expected)
    weights = picking._weights(scores, options)
    torch.testing.assert_close(weights / weights.sum(1, keepdim=True), expected.softmax(1))


def test_tokens_are_drawn_in_proportion_to_their_weights():
    weights, draws = torch.tensor([5.0, 0, 1, 2, 0, 0, 0, 0, 8, 0, 4]), 8000
    tokens = picking.draw(weights.expand(draws, -1), [Answer([1], 1, seed) for seed in range(draws)])
    shares = tokens.flatten().bincount(minlength=len(weights)) / draws
    torch.testing.assert_close(shares, weights / 20, rtol=0, atol=0.015)
    assert not shares[weights == 0].any()


@pytest.fixture
def served(tiny, build):
    """`served(family)(layout)` is a task and its adapted model, on the ranks or in one process."""

    def make(family, four_bits=False, **lora):
        pretrained = tiny(family, initializer_range=0.2) if family != "t5" else tiny(family)
        task = prepare(lk.Data([{"q": "a", "a": "b"}], prompt="q", response="a"), model=pretrained).task

        def serve(layout=None, fast=True):
            model = with_adapters(build(task, pretrained), **lora)
            if four_bits:
                lk.quantize(model)
            if fast:
                with_fast_paths(task, model)
            if layout:
                lk.parallelize(model, layout)
            return task, model.eval()

        return serve

    return make


def sampled(task, model, prompts=PROMPTS, n=2, seed=0, **options):
    with own_random_state(seed):
        return [each.token_ids for each in task.objective.rollouts(model, prompts, SAMPLING | options, n)]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"typical_p": 0.9}),
        ("llama", {"num_beams": 2, "eos_token_id": 2}),
        ("t5", {}),
    ],
)
def test_samples_follow_the_seed_and_the_prompt_and_not_their_neighbours(served, family, options):
    task, model = served(family)()
    together = sampled(task, model, **options)
    assert together != sampled(task, model, seed=1, **options)
    assert together[2:4] == sampled(task, model, PROMPTS[1:2], batch_size=1, **options)
    # The prompt "a" comes twice.
    assert together[:2] + together[4:6] == sampled(task, model, ["a"], n=4, **options)
    assert together[:2] != together[4:6]


def test_fewer_answers_run_at_once_if_their_keys_and_values_would_not_fit(served, monkeypatch):
    task, model = served("llama")()
    expected, config, rows = sampled(task, model), model.config, []
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    longest = max(map(len, task.encoder.encode_prompts(PROMPTS, {}))) + SAMPLING["max_new_tokens"]
    monkeypatch.setattr(sampler, "_SMALL_CACHE_TOKENS", 0)
    monkeypatch.setattr(process, "free_bytes", lambda: 3.5 * per_token * longest / sampler._CACHE_SHARE)
    model.register_forward_hook(lambda _, args, output: rows.append(output.logits.shape[1]))
    assert sampled(task, model) == expected and max(rows) == 3


def test_generate_draws_what_the_sampler_draws(served):
    serve = served("llama")
    assert sampled(*serve(), top_p=0.9) == sampled(*serve(fast=False), top_p=0.9)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (lk.Layout(shard=2), {"four_bits": True}),
        (lk.Layout(tensor=2), {}),
        (lk.Layout(tensor=2), {"four_bits": True, "dora": True}),
        pytest.param(lk.Layout(replicate=2), {}, marks=pytest.mark.full),
    ],
    ids=str,
)
def test_samples_are_the_same_in_every_layout_with_or_without_copies(two_ranks, served, layout, settings):
    serve = served("llama", **settings)

    def work():
        from unittest.mock import patch

        task, model = serve(layout)
        with_copies = sampled(task, model, batch_size=3)
        with patch.object(process, "free_bytes", lambda: 0):
            without_copies = sampled(task, model, batch_size=3)
        # Only one rank is short of memory, and all have to do as it does.
        free_bytes = patch.object(process, "free_bytes", lambda: 10**12 * lk.rank())
        with free_bytes, patch.object(sampler, "_SMALL_CACHE_TOKENS", 0):
            return with_copies, without_copies, sampled(task, model, batch_size=3)

    expected = sampled(*serve(fast=False))
    assert len(set(map(len, expected))) > 2
    assert two_ranks.run(work) == [(expected, expected, expected)] * 2


@pytest.mark.parametrize(
    ("dtype", "size", "matmuls"),
    [(torch.float32, 1e-5, 1), (torch.bfloat16, 1, 1), (torch.bfloat16, 1e-5, 3)],
)
@pytest.mark.parametrize("four_bits", [False, True])
@torch.no_grad()
def test_copy_is_merged_unless_that_rounds_the_update_away(dtype, size, matmuls, four_bits):
    torch.manual_seed(0)
    model = with_adapters(torch.nn.Sequential(torch.nn.Linear(64, 64)).to(dtype))
    model[0].lora_B *= size
    if four_bits:
        lk.quantize(model)
    x, before = (
        torch.randn(3, 64, dtype=dtype),
        {name: each.clone() for name, each in model.state_dict().items()},
    )
    expected = model(x)
    with weight_copies(model):
        model(x)
        with torch.profiler.profile() as profile:
            found = model(x)
    names = [event.name for event in profile.events()]
    assert sum(map(names.count, ("aten::mm", "aten::addmm", "aten::addmm_"))) == matmuls
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.03)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model(x), expected) and "forward" not in vars(model[0])


@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 4), (1, 65)], ids=str)
@torch.no_grad()
def test_packed_weights_give_the_plain_product(shape, monkeypatch):
    monkeypatch.setattr(onednn, "SMALLEST_WEIGHT", 0)
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(*sizes) for sizes in [(24, 48), (48, 32), (32, 20)]))
    model, x = with_adapters(model, exclude=["1"]), torch.randn(*shape, 24)
    with weight_copies(model):
        found = model(x)
    torch.testing.assert_close(found, model(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"temperature": -1}, "temperature"), ({"top_p": 1.5}, "0 to 1"), ({"top_k": 0.5}, "whole number")],
)
def test_bad_option_is_refused(served, options, message):
    with pytest.raises(lk.ConfigError, match=message):
        sampled(*served("llama")(), **options)


@pytest.mark.gpu
def test_host_waits_for_the_gpu_once_for_each_token(served, pretend):
    task, model = served("llama")()
    expected, waits = sampled(task, model), []
    assert sampled(task, model.cuda()) == expected
    for tokens in (4, 9):
        with pretend.watching_syncs() as places:
            sampled(task, model, max_new_tokens=tokens, min_new_tokens=tokens, top_k=0, top_p=0.9)
        waits.append(places.total())
    assert waits[1] - waits[0] == 5
