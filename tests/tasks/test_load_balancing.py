from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from prepared_data import prepare, with_fast_paths

import lorakit as lk
from lorakit.parallel import process
from lorakit.parallel.randomness import own_random_state

ROWS = [{"q": "abcdefghij"[:size], "a": "xyz" * (size % 3 + 1)} for size in (9, 2, 5, 1, 7)]
PROMPTS = [row["q"] for row in ROWS]
LAYOUTS = {
    "ddp": {"replicate": 2},
    "gathered": {"shard": 2},
    "too large": {"shard": 2},
    "too large, no reshard": {"shard": 2, "reshard": False},
    "tensor": {"tensor": 2},
}


def generate(model, task, prompts, seed, options):
    with own_random_state(seed):
        return task.objective.answer(model.eval(), prompts, **options)


def free_memory(layout):
    return patch.object(process, "free_bytes", lambda: 0) if "too large" in layout else nullcontext()


@pytest.fixture
def served(tiny, build):
    """`served(family)(layout)` is a task and its model, on the ranks or in one process."""

    def make(family, **columns):
        pretrained = tiny(family)
        task = prepare(lk.Data(ROWS, **columns or {"prompt": "q", "response": "a"}), model=pretrained).task

        def serve(layout=None):
            model = build(task, pretrained)
            if layout:
                with_fast_paths(task, model)
                lk.parallelize(model, lk.Layout(**LAYOUTS[layout]))
            return model, task

        return serve

    return make


@pytest.mark.parametrize(
    ("family", "layout"),
    [*(("llama", layout) for layout in LAYOUTS), ("t5", "gathered"), ("t5", "too large")],
)
def test_ranks_that_end_apart_or_get_no_row_answer_as_one_process(two_ranks, served, family, layout):
    serve = served(family)
    sampling = {"temperature": 1.0, "max_new_tokens": 12, "eos_token_id": list(range(40)), "batch_size": 2}
    calls = [
        (PROMPTS, {"max_new_tokens": 3}),
        (PROMPTS[:1], {"max_new_tokens": 3}),
        ([], {}),
        (PROMPTS, sampling),
    ]

    def work(layout=None):
        model, task = serve(layout)
        with free_memory(layout or ""):
            return [generate(model, task, prompts, 0, options) for prompts, options in calls]

    expected = work()
    assert len(set(map(len, expected[-1]))) > 1
    assert two_ranks.run(work, layout) == [expected] * 2


@pytest.mark.parametrize("layout", ["ddp", "gathered", "too large"])
@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [[5, 5], [5, 5]]),
        # `generate` pads. With a line break and two new tokens, six rows of up to 8 tokens equal four of 12.
        ({"no_repeat_ngram_size": 9}, [[6, 6], [4, 4]]),
    ],
)
def test_each_data_rank_answers_its_share(two_ranks, served, layout, options, shares):
    serve = served("llama")

    def work():
        (model, task), rows = serve(layout), []
        model.lm_head.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[:-1].numel()))
        with free_memory(layout):
            generate(model, task, PROMPTS * 2, 0, {"max_new_tokens": 2, **options})
        return rows

    assert two_ranks.run(work) == shares


@pytest.mark.parametrize("layout", ["gathered", "too large"])
def test_prompt_that_one_rank_refuses_is_refused_on_all_and_the_model_goes_on(two_ranks, served, layout):
    serve = served("gpt2")

    def work(layout=None):
        model, task = serve(layout)
        with free_memory(layout or ""):
            with pytest.raises(lk.ConfigError, match="the model takes 512"):
                generate(model, task, ["a", "b" * 600], 0, {"max_new_tokens": 3})
            # One rank stops at the end of the context, while the other still writes.
            answers = generate(model, task, ["a", "b" * 509], 0, {"max_new_tokens": 6, "batch_size": 1})
        return answers, model(torch.tensor([[5]])).logits.argmax().item()

    assert two_ranks.run(work, layout) == [work()] * 2
