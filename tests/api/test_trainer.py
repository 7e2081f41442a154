"""`lk.Trainer`, with `lk.train` and steps written by hand as the oracles."""

import os
import random
import signal
from itertools import chain

import pandas as pd
import psutil
import pytest
import torch
import toy
import transformers
from real_kernel import Kernel
from tiers import large_only_in_full, only_in_full
from toy_experiment import assert_same_run, stateful_experiment, toy_experiment, wait_until

import lorakit as lk

ROWS = [{"q": "ab" * (1 + n % 4), "a": "c" * (1 + n % 3)} for n in range(14)]
LAYOUTS = [lk.Layout(), lk.Layout(replicate=2), lk.Layout(shard=2), lk.Layout(tensor=2)]
LAYOUTS += [lk.Layout(shard=2, tensor=2), lk.Layout(replicate=2, shard=2, recompute=True)]


@pytest.fixture
def open_trainer(tmp_path):
    return lambda experiment, name="live", **options: lk.Trainer(
        experiment, tmp_path / name, device="cpu", **options
    )


def on_text(model, **changes):
    data = lk.Data(ROWS, eval=ROWS[:3], prompt="q", response="a")
    return lk.Experiment(model, data, **{"layout": lk.Layout(shard=2), "batch_size": 4, "lr": 0.01} | changes)


def generate_wrongly(trainer):
    with pytest.raises(lk.ConfigError, match="no_such_option"):
        trainer.generate("a", no_such_option=1)


@pytest.mark.parametrize("seed", [1, *only_in_full(0, 2, 3, 4, 5)])
def test_any_way_of_cutting_a_run_gives_the_bits_of_train(seed, tiny, train, open_trainer):
    chance = random.Random(seed)
    settings = {
        "steps": 12,
        "warmup": 2,
        "schedule": "cosine",
        "ema": 0.9,
        "ema_snapshots": 4,
        "eval_every": 4,
    }
    experiment = on_text(tiny("llama"), lora=lk.LoRA(dropout=0.2), layout=LAYOUTS[1 + seed % 3], **settings)
    expected = train(experiment)
    with open_trainer(experiment) as trainer:
        calls = {
            "train": lambda: trainer.train(min(chance.randint(1, 3), 12 - len(trainer.run.metrics))),
            "save": trainer.save,
            "rewind": lambda: trainer.rewind(chance.choice([0, *trainer.run.checkpoints * 3])),
            "sample": lambda: trainer.sample(["ab", "abab", "b"], n=2, max_new_tokens=3),
            "evaluate": lambda: trainer.evaluate(weights=chance.choice(["live", "ema", "base"])),
            "another job": lambda: expected.evaluate(),
            "bad call": lambda: generate_wrongly(trainer),
        }
        for name in chance.choices([*calls, "train", "train", "train"], k=16):
            calls[name]()
        trainer.train()
    assert trainer.run.status == "finished"
    assert_same_run(trainer.run, expected)


def test_own_model_and_loss_in_fp16(train, open_trainer):
    experiment = stateful_experiment(precision="fp16")
    with open_trainer(experiment) as trainer:
        assert trainer.train(5).step.tolist() == [1, 2, 3, 4, 5]
        lk.launch(lk.rank, device="cpu")
        assert trainer.train().step.tolist() == list(range(6, 13))
    assert_same_run(trainer.run, train(experiment))


def test_rate_holds_from_then_on_past_the_end_and_across_a_resume(open_trainer):
    with open_trainer(toy_experiment(steps=3)) as trainer:
        trainer.train(2)
        trainer.save()
        trainer.train(1, lr=0.5)
        trainer.train(2)
    with open_trainer(toy_experiment(steps=3), resume=True) as trainer:
        trainer.train(1)
        assert trainer.run.metrics.lr.tolist() == [0.1, 0.1, 0.5, 0.5, 0.5, 0.5]
        trainer.rewind(2)
        assert trainer.train(1).lr.tolist() == [0.1]


def test_step_on_the_datas_rows_is_the_experiments_step(tiny, train, open_trainer):
    experiment = on_text(tiny("llama"), shuffle=False, steps=1, batch_size=7, optimizer="sgd")
    with open_trainer(experiment.replace(batch_size=2)) as trainer:
        metrics = trainer.step(pd.DataFrame(ROWS[:7]))
    expected = train(experiment)
    toy.assert_matches(metrics["loss"], expected.metrics.loss[0].item())
    toy.assert_matches(trainer.run.adapter(), expected.adapter())


def response_logprobs(model, tokenizer, row):
    prompt = tokenizer(row["prompt"] + "\n")["input_ids"]
    scores = model(torch.tensor([prompt + row["token_ids"]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return scores[range(len(scores)), row["token_ids"]]


@pytest.mark.parametrize("layout", large_only_in_full(LAYOUTS), ids=repr)
def test_policy_gradient_step_equals_one_by_hand(layout, tiny, open_trainer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny("llama"))
    experiment = on_text(
        tiny("llama"), layout=layout, optimizer="sgd", lr=0.5, max_grad_norm=None, micro_batch_size=3
    )
    with open_trainer(experiment) as trainer:
        trainer.train(1)
        trainer.save()
        # So many tokens stop an answer that they end at different times.
        sampled = trainer.sample(
            ["ab", "a longer one", "b"], n=4, max_new_tokens=6, eos_token_id=list(range(60))
        )
        rows = sampled.drop(index=[1, 2, 3, 5]).reset_index(drop=True)
        assert rows.token_ids.map(len).nunique() > 1
        assert rows.finished.tolist() == [tokens[-1] < 60 for tokens in rows.token_ids]
        model = trainer.run.model()
        exact = [response_logprobs(model, tokenizer, row) for row in rows.to_dict("records")]
        for found in (rows.logprobs, trainer.logprobs(rows)):
            toy.assert_matches(list(map(torch.tensor, found)), exact, 1e-5)
        rows["advantage"] = torch.linspace(-1, 2, len(rows)).tolist()
        rows["logprobs"] = [[p + (-0.5, 0, 0.5)[n % 3] for p in each] for n, each in enumerate(rows.logprobs)]
        metrics = trainer.step(rows)
    total = 0
    for logprobs, row in zip(exact, rows.itertuples(), strict=True):
        ratio = (logprobs - torch.tensor(row.logprobs)).exp()
        total = total - torch.minimum(ratio * row.advantage, ratio.clamp(0.8, 1.2) * row.advantage).sum()
    (loss := total / sum(map(len, exact))).backward()
    toy.assert_matches(metrics["loss"], loss.item(), 1e-5)
    expected = {name: p.detach() - 0.5 * p.grad for name, p in model.named_parameters() if p.requires_grad}
    toy.assert_matches(trainer.run.adapter(), expected, 1e-5)


def test_one_row_on_two_ranks_with_an_own_loss(tiny, open_trainer):
    with open_trainer(on_text(tiny("qwen2"))) as trainer:
        row = trainer.sample("ab", seed=3, max_new_tokens=4, temperature=0.5)
        assert row.equals(trainer.sample("ab", seed=3, max_new_tokens=4, temperature=0.5))
        metrics = trainer.step(
            row.assign(weight=2.0), loss=lambda logprobs, row: -row["weight"] * logprobs.sum()
        )
        toy.assert_matches(metrics["loss"], -2 * pd.Series(row.logprobs[0]).mean().item(), 1e-5)
        assert sum(trainer.logprobs(row)[0]) > sum(row.logprobs[0])
        toy.assert_matches(trainer.logprobs(row, "base")[0], row.logprobs[0], 1e-5)


def test_sample_takes_what_generate_takes_and_its_rows_keep_their_prompt(tiny, open_trainer):
    tools = [{"name": "timer"}]
    with open_trainer(on_text(tiny("qwen2"))) as trainer:
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "ab"}]
        options = {"n": 2, "seed": 1, "max_new_tokens": 8, "tools": tools}
        rows = trainer.sample("ab", system="Be brief.", **options)
        assert rows.logprobs.tolist() == trainer.sample([chat], **options).logprobs.tolist()
        toy.assert_matches(
            *(torch.tensor([*chain(*each)]) for each in (trainer.logprobs(rows), rows.logprobs)), 1e-5
        )

        whole = trainer.sample("ab", n=6, seed=2, max_new_tokens=12)
        stop = next(letter for letter in whole.response[0] if letter.isascii() and letter.isalnum())
        cut = trainer.sample("ab", n=6, seed=2, max_new_tokens=12, stop_strings=[stop])
        assert cut.response.tolist() == ["".join(text.partition(stop)[:2]) for text in whole.response]
        assert cut.finished.tolist() == (whole.finished | whole.response.str.contains(stop)).tolist()
        assert cut.token_ids.map(len).tolist() == cut.logprobs.map(len).tolist()
        assert cut.token_ids[0] == whole.token_ids[0][: len(cut.token_ids[0])]

        greedy = {"temperature": 0, "max_new_tokens": 9}
        beside = trainer.sample(["a", "b" * 490, "c", "d"], **greedy).token_ids
        assert list(map(len, beside)) == [9, 3, 9, 9]


def test_rows_with_a_column_called_from_or_role_are_answered_one_by_one(tiny, open_trainer):
    rows = [{"from": name, "role": "user", "q": "Hello.", "a": "Hi."} for name in ("Eva", "Ian")]
    experiment = on_text(tiny("llama")).replace(data=lk.Data(rows, prompt="{from}: {q}", response="a"))
    with open_trainer(experiment) as trainer:
        one_by_one = [trainer.generate(row, max_new_tokens=2) for row in rows]
        assert trainer.generate(rows, max_new_tokens=2) == one_by_one
        assert trainer.sample(rows, max_new_tokens=2).group.tolist() == [0, 1]
        assert isinstance(trainer.generate([{"from": "human", "value": "Hello."}], max_new_tokens=2), str)


@pytest.mark.parametrize("kind", ["classifier", "also_train", "full"])
def test_base_is_that_of_the_run(kind, tiny, open_trainer):
    changes = {
        "classifier": {"data": lk.Data(ROWS, eval=ROWS[:3], text="q", label="a")},
        "also_train": {"lora": lk.LoRA(also_train=["norm"])},
        "full": {"lora": None},
    }
    with open_trainer(on_text(tiny("llama")).replace(**changes[kind])) as trainer:
        before = trainer.evaluate()
        trainer.train(1)
        base = trainer.evaluate(weights="base")
        assert trainer.evaluate()["loss"] != base["loss"]
    toy.assert_matches(base, before, 1e-5)
    toy.assert_matches(base, trainer.run.evaluate(weights="base"), 1e-5)


def test_bad_arguments_keep_the_state(tiny, train, open_trainer):
    experiment = on_text(tiny("llama"), steps=3)
    with open_trainer(experiment) as trainer:
        trainer.train(2)
        rows = trainer.sample(["a", "b"], n=2, max_new_tokens=2)
        for call, message in [
            (lambda: trainer.step(rows), "has no advantage"),
            (lambda: trainer.step(rows.assign(advantage=float("nan"))), "advantage nan"),
            (lambda: trainer.step(rows.assign(advantage=1, token_ids=9999)), "this model's tokens"),
            (
                lambda: trainer.step(rows, lambda logprobs, row: logprobs.sum() * (1 // row["group"]), lr=9),
                "ZeroDiv",
            ),
            (lambda: trainer.step(rows, lambda logprobs, row: logprobs), "Return its sum"),
            (lambda: trainer.step([{"question": "a"}]), "no column 'q'"),
            (lambda: trainer.step([]), "no rows"),
            (lambda: trainer.train(-1), "at least 0"),
            (lambda: trainer.rewind(1), "no checkpoint of step 1"),
            (lambda: trainer.evaluate(weights="ema"), "no EMA"),
        ]:
            with pytest.raises(lk.LorakitError, match=message):
                call()
        trainer.train()
    toy.assert_equal(trainer.run.adapter(), train(experiment).adapter())
    with pytest.raises(lk.ConfigError, match=r"closed.*resume=True"):
        trainer.train()


def test_killed_rank_is_said_and_the_run_goes_on_from_the_last_save(two_ranks, train, open_trainer, capsys):
    with open_trainer(stateful_experiment()) as trainer:
        trainer.train(3)
        trainer.save()
        trainer.train(2)
        os.kill(pid := two_ranks.pids[1], signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(pid))
        assert trainer.train(1).step.tolist() == [4]
        assert "goes on from its save at step 3. Steps 4 to 5 are lost." in capsys.readouterr().out
        trainer.train()
    assert_same_run(trainer.run, train(stateful_experiment()))


def test_running_the_cell_again_closes_the_old_trainer_and_one_with_no_step_replaces_nothing(open_trainer):
    first = open_trainer(toy_experiment())
    first.train(2)
    open_trainer(toy_experiment(), overwrite=True).close()
    assert "closed" in repr(first) and first.run.checkpoints == [2]


def test_two_trainers_take_turns_on_the_same_ranks(train, open_trainer):
    with open_trainer(stateful_experiment()) as one, open_trainer(stateful_experiment(lr=0.5), "b") as other:
        for _ in range(3):
            one.train(4)
            other.train(1)
    assert_same_run(one.run, train(stateful_experiment()))


@pytest.mark.slow
@pytest.mark.full
def test_kernel_drives_a_trainer_through_an_interrupt_and_a_killed_rank(tmp_path):
    with Kernel(env={"CUDA_VISIBLE_DEVICES": ""}) as kernel:
        first = kernel.run(f"""
import os, signal, threading, lorakit as lk
data = lk.Data(lk.bundled("task/test.jsonl"), prompt="prompt", response="response")
exp = lk.Experiment(lk.bundled("tiny-decoder"), data, layout=lk.Layout(shard=2), lora=lk.LoRA(dropout=0.1))
ranks = lk.Ranks(2)
trainer = lk.Trainer(exp, {str(tmp_path / "live")!r}, ranks=ranks)
""")
        assert first.error is None
        kernel.run("trainer.train(2); threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()")
        assert "KeyboardInterrupt" in str(kernel.run("trainer.train(10**6)", check=False).error)
        kernel.run("saved = trainer.save(); trainer.train(2)")
        os.kill(int(kernel.run("print(ranks.pids[1])").text), signal.SIGKILL)
        kernel.run("import time; time.sleep(0.5)")
        assert "goes on from its save" in kernel.run("trainer.train(3); trainer.close()").text
        kernel.run(f"""
whole = lk.train(exp.replace(steps=saved + 3), {str(tmp_path / "whole")!r}, ranks=ranks)
assert saved > 2 and all(value.equal(trainer.run.adapter()[name]) for name, value in whole.adapter().items())
""")
