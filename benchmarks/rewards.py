"""Training on rewards and preferences: a round of GRPO, answers of uneven length, and a DPO step.

`--only grpo`, `--only uneven` or `--only dpo` measures one of them, beside its peer.
"""

import tempfile
import time
from contextlib import contextmanager
from functools import partial

import contenders
import pandas as pd
from contenders import MODEL, RANK, RANKS, Result, ours, peer, spread, train_with_trl

import lorakit as lk
from lorakit.compat.onednn import onednn_matmuls

CHAT_MODEL, DDP = f"{MODEL}-Instruct", lk.Layout(replicate=RANKS)
#: A round of GRPO has this many questions, answers to each, and tokens in an answer at most.
QUESTIONS, ANSWERS, TOKENS = 2, 8, 64
COUNTRIES = """
    Argentina Austria Belgium Bulgaria Canada Chile China Colombia Croatia Cuba Denmark Ecuador Egypt Estonia
    Ethiopia Finland France Germany Ghana Greece Hungary Iceland India Indonesia Iran Iraq Ireland Italy
    Jamaica Japan Jordan Kenya Latvia Lebanon Libya Lithuania Malaysia Mexico Mongolia Morocco Nepal Nigeria
    Norway Pakistan Paraguay Peru Poland Portugal Romania Russia Senegal Serbia Slovakia Spain Sweden Syria
    Thailand Tunisia Turkey Uganda Ukraine Uruguay Venezuela Vietnam
""".split()  # noqa: SIM905
#: The prompts are about equally long, and one in eight asks for a long answer.
UNEVEN = [
    f"What is the capital of {country}?" if number % 8 else f"Write a story set in {country}."
    for number, country in enumerate(COUNTRIES)
]
LONGEST = 96


def reward(answer):
    return sum(map(str.isdigit, answer)) / (len(answer) + 1)


@contextmanager
def open_trainer(prompts, options):
    data = lk.Data([{"prompt": prompt} for prompt in prompts], prompt="prompt")
    with lk.Ranks(RANKS, device=options.device) as ranks, tempfile.TemporaryDirectory() as folder:
        optimizer = partial(contenders.timed_optimizer, folder)
        settings = {"layout": DDP, "precision": "fp32", "lora": lk.LoRA(RANK), "optimizer": optimizer}
        experiment = lk.Experiment(CHAT_MODEL, data, steps=options.steps + 1, **settings)
        with lk.Trainer(experiment, f"{folder}/run", ranks=ranks, quiet=True) as trainer:
            yield trainer, folder


def grpo(questions, options):
    with open_trainer(questions, options) as (trainer, folder):
        for step in range(options.steps):
            asked = questions[step * QUESTIONS :][:QUESTIONS]
            rollouts = trainer.sample(asked, n=ANSWERS, max_new_tokens=TOKENS if step else 2)
            rewards = rollouts["response"].map(reward)
            groups = rewards.groupby(rollouts["group"])
            advantages = (rewards - groups.transform("mean")) / (groups.transform("std") + 1e-4)
            trainer.step(rollouts.assign(advantage=advantages))
        return contenders.result_in(folder)


def grpo_with_trl(folder, options, questions):
    import datasets
    import trl

    model = contenders.with_peft(CHAT_MODEL)
    settings = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=QUESTIONS * ANSWERS // RANKS,
        num_generations=ANSWERS,
        max_completion_length=TOKENS,
        shuffle_dataset=False,
        **contenders.trl_settings(options),
    )
    optimizer = contenders.timed_optimizer(
        folder, [each for each in model.parameters() if each.requires_grad]
    )
    trainer = trl.GRPOTrainer(
        model,
        lambda completions, **_: [reward(each[0]["content"]) for each in completions],
        settings,
        datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": each}]} for each in questions]),
        optimizers=(optimizer, None),
    )
    # The first round isn't timed, so its answers may as well be short.
    trainer.generation_config.max_new_tokens = 2
    optimizer.register_step_post_hook(lambda *_: setattr(trainer.generation_config, "max_new_tokens", TOKENS))
    trainer.log = lambda *_, **__: None
    trainer.train()


def uneven(options):
    with open_trainer(UNEVEN, options) as (trainer, _):
        trainer.sample(["a", "b"], max_new_tokens=1)
        began = time.perf_counter()
        lengths = trainer.sample(UNEVEN, temperature=0, max_new_tokens=LONGEST)["token_ids"].map(len)
        seconds = time.perf_counter() - began
    print(f"{lengths.sum()} tokens, in answers of {spread(lengths, '{:.0f}')}.")
    return Result(seconds, 0)


def uneven_with_peft(folder, options):
    """transformers' `generate`, on one padded batch for each rank. The ranks get equally many stories."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL, padding_side="left")
    model, share = contenders.with_peft(CHAT_MODEL).to(options.device).eval(), len(UNEVEN) // RANKS
    for prompts, tokens in ((["a"], 1), (UNEVEN[lk.rank() * share :][:share], LONGEST)):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )
        model.generate(**inputs.to(options.device), do_sample=False, max_new_tokens=tokens)
        contenders.note_time(folder)


def uneven_with_continuous_batching(folder, options):
    """transformers' continuous batching, given merged adapters and lorakit's matmuls."""
    import transformers

    tokenizer, share = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL), len(UNEVEN) // RANKS
    model = contenders.with_peft(CHAT_MODEL).merge_and_unload().to(options.device).eval()
    cache = transformers.ContinuousBatchingConfig(max_memory_percent=0.1, max_batch_tokens=256)
    for prompts, tokens in ((["a"], 1), (UNEVEN[lk.rank() * share :][:share], LONGEST)):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        settings = transformers.GenerationConfig(max_new_tokens=tokens, eos_token_id=tokenizer.eos_token_id)
        with onednn_matmuls(model):
            answers = model.generate_batch(inputs, settings, cache)
        assert len(answers) == len(prompts) and all(each.generated_tokens for each in answers.values())
        contenders.note_time(folder)


def main():
    options = contenders.arguments(__doc__, steps=2)
    questions = pd.read_json(options.data / "gsm8k/train.jsonl", lines=True)["question"]
    questions = questions[: options.steps * QUESTIONS].tolist()
    pairs = pd.read_json(options.data / "qa_preferences/train.jsonl", lines=True)
    pairs[:4] = pairs[:4].map(lambda text: text[:20])  # The first step isn't timed.
    their_pairs = pairs.assign(prompt=pairs.prompt + "\n").to_dict("records")
    pair_data = lk.Data(pairs, prompt="prompt", chosen="chosen", rejected="rejected")
    rows = {
        "grpo": lambda: grpo(questions, options),
        "grpo in TRL": lambda: peer(grpo_with_trl, options, questions),
        "uneven": lambda: uneven(options),
        "uneven in PEFT": lambda: peer(uneven_with_peft, options),
        "uneven in continuous batching": lambda: peer(uneven_with_continuous_batching, options),
        "dpo": lambda: ours(MODEL, pair_data, DDP, options, batch_size=4),
        "dpo in TRL": lambda: peer(train_with_trl, options, "DPO", MODEL, their_pairs, 4),
    }
    contenders.print_against_peers(rows, options)


if __name__ == "__main__":
    main()
