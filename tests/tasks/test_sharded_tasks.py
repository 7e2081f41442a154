import pytest
import torch
from prepared_data import prepare, with_fast_paths

import lorakit as lk
from lorakit.engine.objective import batch_loss

ROWS = [{"q": "abcdefghij"[:size], "a": "xyz" * (size % 3 + 1)} for size in (9, 2, 5, 1)]
PROMPTS, LABELS = {"prompt": "q", "response": "a"}, {"text": "q", "label": "a"}


@pytest.mark.parametrize(
    ("family", "columns", "layout"),
    [
        ("llama", PROMPTS, {"shard": 2, "recompute": True}),
        ("qwen3", PROMPTS, {"tensor": 2}),
        ("gpt2", PROMPTS, {"replicate": 2}),
        ("t5", PROMPTS, {"shard": 2}),
        ("bert", LABELS, {"shard": 2}),
    ],
)
def test_parallel_model_answers_and_learns_as_one_process_does(
    two_ranks, tiny, build, family, columns, layout
):
    pretrained = tiny(family)
    prepared = prepare(lk.Data(ROWS, **columns), model=pretrained)

    def work(layout):
        task, prompts = prepared.task, [row["q"] for row in ROWS]
        model = build(task, pretrained)
        lk.inject(model, lk.LoRA(rank=4))
        if layout:
            with_fast_paths(task, model)
            lk.parallelize(model, lk.Layout(**layout))
        # Answering comes first, before a training step has gathered any weights.
        answers = (
            task.objective.answer(model, prompts)
            if "label" in columns
            else task.objective.answer(model, prompts, max_new_tokens=5)
        )
        total, count = batch_loss(
            task.objective, model, task.objective.collate(list(prepared.train)), len(ROWS)
        )
        (total / count).backward()
        lk.sync_gradients(model)
        return answers, torch.tensor([total.item() / count, lk.clip_gradients(model, max_norm=1.0)])

    expected_answers, expected = work(None)
    for answers, loss_and_norm in two_ranks.run(work, layout):
        assert answers == expected_answers
        torch.testing.assert_close(loss_and_norm, expected, rtol=1e-6, atol=1e-6)
