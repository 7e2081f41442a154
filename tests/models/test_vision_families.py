"""Each of transformers' image-text-to-text models trains on two FSDP2 ranks, or is refused by name.

The oracle is transformers alone: its processor and its model, given one row at a time.
"""

import pytest
import torch
import toy
import vision_families
from tiers import only_in_full
from torch import nn
from torch.nn.functional import cross_entropy
from vision_families import picture, save_family, their_inputs

import lorakit as lk

WIDE, TALL, SMALL = picture(70, 40), picture(30, 90), picture(20, 20)
#: One rank gets two pictures, and the other none.
UNEVEN = [("Which is wider?", "The first.", [WIDE, TALL]), ("Two and two?", "Four.", [])]
#: However these are divided, a rank has rows with and without pictures. Two prompts have the same tokens.
MIXED = [
    ("What is it?", "Tiles.", [WIDE]),
    ("Hello.", "Hello!", []),
    ("What is it?", "Blocks.", [picture(70, 40, seed=1)]),
    ("And these?", "Stripes and dots.", [TALL, SMALL]),
    ("Say a few more words than that.", "No.", []),
    ("Big?", "No, small.", [SMALL]),
]
#: So small that two steps leave the model as it was, while each B, which starts at zero, sums its gradients.
RATE = 1e-9
NEW_TOKENS = 5
#: Packed tiles, positions in a grid, a refusal, and logits that the model changes in place.
CHEAP = ("llava_next", "qwen3_vl", "mllama", "chameleon")
#: The families that lorakit refuses, and a word of each refusal.
REFUSED = {
    **dict.fromkeys(("blip", "blip-2", "git", "instructblip"), "one picture with every text"),
    **dict.fromkeys(("diffusion_gemma", "paligemma", "pi0", "pi05"), "attend to those after it"),
    **dict.fromkeys(
        ("emu3", "hunyuan_vl", "minicpmv4_6", "minicpmv4_7", "mllama"), "another loss in a batch"
    ),
    **dict.fromkeys(("pp_chart2table", "shieldgemma2"), "prompts of its own"),
    **dict.fromkeys(("idefics", "molmo3", "perception_lm"), "can't batch"),
}


def chat(question, answer, pictures):
    parts = [*({"type": "image", "image": each} for each in pictures), {"type": "text", "text": question}]
    asked = {"role": "user", "content": parts}
    return [asked, {"role": "assistant", "content": [{"type": "text", "text": answer}]}]


def as_rows(rows):
    """With placeholders in the messages, and the pictures in a column."""
    made = []
    for question, answer, pictures in rows:
        messages = chat(question, answer, pictures)
        messages[0]["content"][: len(pictures)] = [{"type": "image"}] * len(pictures)
        made.append({"messages": messages, "images": pictures})
    return made


def their_losses(model, processor, row):
    """The loss of each of the answer's tokens, and of the stop token and the line break after them."""
    inputs = their_inputs(processor, chat(*row)).to(model.dtype)
    ids = inputs["input_ids"][0]
    end = int((ids == processor.tokenizer.eos_token_id).nonzero()[-1]) + 2
    start = end - 2 - len(row[1])
    assert processor.tokenizer.decode(ids[start : end - 2]) == row[1]
    logits = model(**inputs, use_cache=False).logits[0]
    return cross_entropy(logits[start - 1 : end - 1], ids[start:end], reduction="none")


def their_loss(model, processor, rows):
    """It also adds to the model's gradients."""
    loss = torch.cat([their_losses(model, processor, row) for row in rows]).mean()
    loss.backward()
    return loss.item()


def their_answer(model, processor, row):
    inputs = their_inputs(processor, chat(*row)[:1], add_generation_prompt=True).to(model.dtype)
    stop = processor.tokenizer.eos_token_id
    tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=stop)
    return processor.tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def answer_sees_ahead(model, processor):
    with torch.no_grad():
        one, other = (their_losses(model, processor, ("What?", f"It is {end}", [WIDE])) for end in ("A", "B"))
    return not torch.allclose(one[:6], other[:6], atol=1e-6)


def linear_layers(model):
    """All that can take an adapter, in the vision tower too."""
    uncalled = {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    # In training, Gemma 3n too reads these weights without calling their layers.
    uncalled |= {each for name, each in model.named_modules() if name.endswith("altup.correction_coefs")}
    skipped = {*uncalled, model.get_output_embeddings()}
    return {
        name: each for name, each in model.named_modules() if type(each) is nn.Linear and each not in skipped
    }


def experiment_on(folder, lora):
    data = lk.Data(as_rows(MIXED), messages="messages", image="images")
    return lk.Experiment(
        folder,
        data,
        lora=lora,
        layout=lk.Layout(shard=2),
        batch_size=6,
        optimizer="sgd",
        lr=RATE,
        max_grad_norm=None,
    )


def assert_same_gradients(ours, layers):
    """B's gradient is the weight's gradient times A, transposed."""
    found, expected = {}, {}
    for name, layer in layers.items():
        adapted = ours.get_submodule(name)
        gradient = torch.zeros_like(layer.weight) if layer.weight.grad is None else layer.weight.grad
        found[name], expected[name] = adapted.lora_B / -RATE, gradient @ adapted.lora_A.T
    largest = max(each.abs().max() for each in expected.values())
    for name, each in expected.items():
        # Rounding follows the largest terms of a sum.
        error, allowed = (found[name] - each).abs().max(), 1e-6 * largest + 1e-4 * each.abs().max()
        assert error.item() <= allowed.item(), name


@pytest.mark.parametrize("family", [*CHEAP, *only_in_full(*sorted({*vision_families.ALL} - {*CHEAP}))])
def test_family_has_transformers_loss_gradients_and_answers_or_is_refused(family, tmp_path):
    saved = save_family(family, tmp_path / "base")
    if saved is None:
        assert family not in CHEAP
        pytest.skip("transformers can't run it at a tiny size")
    layers = linear_layers(saved.model)
    experiment = experiment_on(tmp_path / "base", lk.LoRA(4, targets=list(layers)))
    if reason := "encoder-decoder" if saved.model.config.is_encoder_decoder else REFUSED.get(family):
        with pytest.raises(lk.ConfigError, match=f"{family} .*{reason}"):
            lk.Trainer(experiment, tmp_path / "run", device="cpu")
        return
    assert not answer_sees_ahead(*saved)
    with lk.Trainer(experiment, tmp_path / "run", device="cpu", quiet=True) as trainer:
        questions = [chat(*row)[:1] for row in MIXED]
        answers = trainer.generate(questions, max_new_tokens=NEW_TOKENS, skip_special_tokens=True)
        for rows in (UNEVEN, MIXED):
            toy.assert_matches(trainer.step(as_rows(rows))["loss"], their_loss(*saved, rows), 1e-5)
    assert_same_gradients(lk.Run(tmp_path / "run").model(), layers)
    assert answers == [their_answer(*saved, row) for row in MIXED]
