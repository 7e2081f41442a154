"""Chats with pictures, with transformers' processor and model as the oracle."""

import base64
import functools
import io
import json
import os

import datasets
import numpy as np
import pandas as pd
import peft
import pytest
import torch
import toy
import transformers
from PIL import Image, ImageDraw
from tiers import only_in_full
from torch.nn.functional import cross_entropy
from vision_families import picture, save_family

import lorakit as lk
from lorakit.data.prepare import prepare
from lorakit.storage.cache import trim_cache

WIDE, TALL, SMALL = picture(70, 40), picture(30, 90, 1), picture(20, 20, 2)
#: Each row is a question, its answer and its pictures. In batches of two, some ranks get no picture.
ROWS = [
    ("Which is wider?", "The first.", [WIDE, TALL]),
    ("Two and two?", "Four.", []),
    ("And three?", "Seven.", []),
    ("What is it?", "Blocks.", [SMALL]),
    ("What is it?", "Stripes.", [TALL]),
    ("What is it?", "Tiles.", [WIDE]),
    ("Hello.", "Hello!", []),
    ("Bye.", "Goodbye.", []),
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, *save_family(family, folder)

    return save


@pytest.fixture
def model(saved):
    return saved("idefics3")[0]


def turn(role, *parts):
    typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": typed}


def shown(*pictures):
    return [{"type": "image", "image": each} for each in pictures]


def instructions(rows=ROWS, **options):
    table = [{"question": question, "answer": answer, "images": images} for question, answer, images in rows]
    return lk.Data(table, prompt="question", response="answer", **options)


def their_inputs(processor, messages, **options):
    return processor.apply_chat_template(
        messages, tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def their_logprobs(model, processor, question, answer, pictures):
    """Those of the answer's tokens, and of what closes its turn."""
    asked = [turn("user", *shown(*pictures), question)]
    start = their_inputs(processor, asked, add_generation_prompt=True)["input_ids"].shape[1]
    inputs = their_inputs(processor, [*asked, turn("assistant", answer)])
    ids = inputs["input_ids"][0]
    with torch.no_grad():
        logits = model(**inputs, use_cache=False).logits[0]
    return -cross_entropy(logits[start - 1 : -1], ids[start:], reduction="none")


def their_loss(model, processor, rows):
    return -torch.cat([their_logprobs(model, processor, *row) for row in rows]).mean().item()


def their_answer(model, processor, question, pictures, tokens):
    inputs = their_inputs(processor, [turn("user", *shown(*pictures), question)], add_generation_prompt=True)
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def previewed(data, model):
    """Each example's tokens, and the pictures that are shown with it."""
    examples = data.preview(model).examples
    return [(list(map(tuple, each)), [t.jpeg for t in each if hasattr(t, "jpeg")]) for each in examples]


def png(image):
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def test_every_form_of_a_chat_with_pictures_gives_the_same_example(model, tmp_path):
    (tmp_path / "photos").mkdir()
    names, empty = ["photos/wide.png", "photos/tall.png"], {"type": "image"}
    for name, image in zip(names, (WIDE, TALL), strict=True):
        image.save(tmp_path / name)
    answer, question = turn("assistant", "The first."), "Which?"
    urls = [f"data:image/png;base64,{base64.b64encode(png(each)).decode()}" for each in (WIDE, TALL)]
    tagged = [
        {"from": "human", "value": f"<image>\n<image>\n{question}"},
        {"from": "gpt", "value": "The first."},
    ]
    typed = [turn("user", empty, empty, question), answer]
    in_files = [
        {"messages": typed, "images": names},
        {"messages": tagged, "image": names},
        {"messages": [turn("user", question), answer], "images": names},
        {"messages": [turn("user", *shown(*names), question), answer]},
        {
            "messages": [turn("user", {"type": "image", "path": names[0]}, empty, question), answer],
            "image": names[1],
        },
        {"messages": [{"role": "user", "content": question, "images": names}, answer]},
        {
            "messages": [
                turn("user", *({"type": "image_url", "image_url": {"url": url}} for url in urls), question),
                answer,
            ]
        },
    ]
    sources = [tmp_path / f"{number}.jsonl" for number in range(len(in_files))]
    for source, row in zip(sources, in_files, strict=True):
        source.write_text(json.dumps(row))
    pd.DataFrame([{"messages": json.dumps(typed), "images": names}]).to_csv(
        tmp_path / "rows.csv", index=False
    )
    dataset = datasets.Dataset.from_list([{"messages": typed, "images": [WIDE, TALL]}])
    dataset.to_parquet(tmp_path / "rows.parquet")
    sources += [
        tmp_path / "rows.csv",
        tmp_path / "rows.parquet",
        dataset,
        pd.read_parquet(tmp_path / "rows.parquet"),
    ]
    sources += [[[turn("user", *shown(WIDE, np.asarray(TALL)), question), answer]]]

    expected = previewed(instructions([(question, "The first.", [WIDE, TALL])]), model)
    tokens, pictures = expected[0]
    assert len(pictures) == 2
    assert "".join(text for text, loss in tokens if loss).strip() == "The first.<|im_end|>"
    for source in sources:
        assert previewed(lk.Data(source, messages="messages"), model) == expected, source


def test_folder_with_a_metadata_table_is_a_source_of_chats(model, tmp_path):
    WIDE.save(tmp_path / "wide.png")
    (tmp_path / "metadata.csv").write_text("file_name,question,answer\nwide.png,What?,Tiles.\n")
    (tmp_path / "._metadata.csv").write_bytes(b"\0")
    expected = previewed(instructions([("What?", "Tiles.", [WIDE])]), model)
    assert previewed(lk.Data(tmp_path, prompt="question", response="answer"), model) == expected


@pytest.mark.parametrize(
    ("question", "images", "message"),
    [
        ("<image><image>Which?", [WIDE], "1 picture for 2 placeholders"),
        ("<image>Which?", [WIDE, TALL], "2 pictures for 1 placeholder"),
        ("<image>Which?", [], "0 pictures for 1 placeholder"),
        ("Which?", ["https://example.com/a.png"], "is a URL"),
        ("Which?", {"url": "https://example.com/a.png"}, "neither 'bytes' nor 'path'"),
        ("Which?", ["iVBOR" * 200], "can't read"),
        ("Which?", "python:3.11", 'look like a picture.*image=""'),
        ("Which?", ["no-such-file.png"], "can't read .*no-such-file.png"),
    ],
)
def test_row_whose_pictures_are_wrong_is_named(model, question, images, message):
    with pytest.raises(lk.DataError, match=f"row 1.*{message}"):
        instructions([ROWS[0], (question, "That.", images)]).preview(model)


def test_model_that_reads_only_text_never_drops_a_picture_unasked():
    text_model = lk.bundled("tiny-decoder")
    with pytest.raises(lk.DataError, match=r'row 0.*reads only text.*image=""'):
        instructions().preview(text_model)
    with pytest.raises(lk.ConfigError, match="reads only text"):
        instructions(image="images").preview(text_model)
    with pytest.raises(lk.DataError, match="reads only text"):
        lk.Data([[turn("user", *shown(WIDE), "What?"), turn("assistant", "Tiles.")]], messages="m").preview(
            text_model
        )
    assert len(instructions(image="").preview(text_model).examples) == 3
    containers = instructions([("Write an SVG <image>.", "Done.", "ubuntu:22.04")]).preview(text_model)
    assert "<image>" in repr(containers)
    assert "isn't used" in containers.notes[0]


def test_picture_token_in_a_row_without_pictures_is_refused(model):
    with pytest.raises(lk.DataError, match=r"row 1.*has no picture, but"):
        instructions([ROWS[0], ("Which tag?", "Use <image>.", [])]).preview(model)


def test_run_on_text_alone_reads_the_tag_in_a_prompt_as_text(model):
    data = instructions(ROWS[1:3])
    encoder = prepare(lk.Experiment(model, data), data).task.encoder
    assert "docker run <image>" in encoder.text.tokenizer.decode(encoder.encode_prompt("docker run <image>"))


def test_cache_keeps_the_pictures_of_a_living_process(model, monkeypatch, tmp_path):
    monkeypatch.setenv("LORAKIT_CACHE", str(tmp_path))
    instructions().preview(model)
    for file in (tmp_path / "data").iterdir():
        os.utime(file, (1, 1))
    monkeypatch.setenv("LORAKIT_CACHE_GB", "0")
    trim_cache()
    assert [file.suffix for file in (tmp_path / "data").iterdir()] == [".media"] * 3


def test_row_is_never_cut_inside_a_picture(saved):
    folder, _, processor = saved("idefics3")
    first = [turn("user", *shown(WIDE), "One?"), turn("assistant", "Yes.")]
    chat = [*first, turn("user", *shown(TALL), "Two?"), turn("assistant", "A long answer.")]
    one, both = (their_inputs(processor, each)["input_ids"].shape[1] for each in (first, chat))

    def kept(max_length):
        preview = lk.Data([chat], messages="m", max_length=max_length).preview(folder)
        pictures = sum(hasattr(token, "jpeg") for token in preview.examples[0])
        return pictures, preview.counts["train"]["tokens"], preview.counts["train"]["cut"]

    assert kept(both) == (2, both, 0)
    assert kept(both - 5) == (2, both - 5, 1)
    assert {kept(length) for length in range(one, both - 20, 5)} == {(1, one, 1)}
    with pytest.raises(lk.DataError, match="no labelled token"):
        kept(12)


def test_edited_picture_is_read_again(model, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"question": "What?", "answer": "It.", "image": "a.png"}))
    for image in (WIDE, TALL):
        image.save(tmp_path / "a.png")
        found = previewed(lk.Data(tmp_path / "rows.jsonl", prompt="question", response="answer"), model)
        assert found == previewed(instructions([("What?", "It.", [image])]), model)


def test_questions_about_one_picture_stay_on_one_side_of_a_split():
    rows = [(f"Question {at}?", "Yes.", [picture(8, 8, at // 4)]) for at in range(16)]
    kept = instructions(rows, eval=0.25).rows()
    assert kept["images"].map(str).value_counts().tolist() == [4, 4, 4]


def own_loss(model, batch):
    return model(**batch, use_cache=False).loss * (count := (batch["labels"] != -100).sum()), count


EVERYWHERE = lk.LoRA(4, targets=["q_proj", "v_proj"])
LAYOUTS = {
    "fsdp": lk.Layout(shard=2),
    "ddp": lk.Layout(replicate=2),
    "recompute": lk.Layout(shard=2, recompute=True, prefetch=1),
    "replicated": lk.Layout(shard=2, adapters="replicated"),
    "tensor": lk.Layout(shard=2, tensor=2),
    "hsdp": lk.Layout(replicate=2, shard=2),
}


@pytest.mark.parametrize(
    ("layout", "lora", "loss"),
    [
        ("fsdp", lk.LoRA(4), None),
        ("fsdp", EVERYWHERE, own_loss),
        ("ddp", EVERYWHERE, None),
        *(
            pytest.param(layout, lora, loss, marks=pytest.mark.full)
            for layout in LAYOUTS
            for lora, loss in ((lk.LoRA(4), own_loss), (EVERYWHERE, None), (None, None))
            if lora or layout != "replicated"
        ),
    ],
)
def test_ranks_with_different_pictures_train_as_one_process(saved, train, layout, lora, loss):
    folder, theirs, processor = saved("idefics3")
    batch = 4 if layout == "hsdp" else 2
    settings = {
        "batch_size": batch,
        "shuffle": False,
        "steps": 4,
        "optimizer": "sgd",
        "lr": 0.5,
        "loss": loss,
    }
    experiment = lk.Experiment(folder, instructions(), layout=LAYOUTS[layout], lora=lora, **settings)
    run, alone = train(experiment), train(experiment.replace(layout=lk.Layout()), "alone")
    toy.assert_matches(run.metrics.loss[0].item(), their_loss(theirs, processor, ROWS[:batch]), 1e-5)
    ours, expected = run.model().state_dict(), alone.model().state_dict()
    toy.assert_matches(ours, expected, 1e-5)
    in_tower = [name for name in ours if "vision" in name and "lora_B" in name]
    assert bool(in_tower) == (lora is EVERYWHERE)
    assert all(ours[name].any() for name in in_tower)


@pytest.mark.parametrize("family", ["idefics3", *only_in_full("llava", "gemma3", "qwen2_vl")])
def test_run_answers_about_pictures_as_its_export_does(family, saved, train, tmp_path):
    folder, _, processor = saved(family)
    held_out = [{"question": q, "answer": a, "images": images} for q, a, images in ROWS[:4]]
    settings = {
        "steps": 3,
        "batch_size": 8,
        "lr": 0.01,
        "samples": 4,
        "sample_options": {"max_new_tokens": 5},
    }
    experiment = lk.Experiment(folder, instructions(eval=held_out), layout=lk.Layout(shard=2), **settings)
    run = train(experiment)
    export = run.export(tmp_path / "adapter")
    processor = transformers.AutoProcessor.from_pretrained(export) if family == "idefics3" else processor
    theirs = peft.PeftModel.from_pretrained(
        transformers.AutoModelForImageTextToText.from_pretrained(folder), export
    )

    toy.assert_matches(run.evaluate()["loss"], their_loss(theirs, processor, ROWS[:4]), 1e-5)
    expected = [their_answer(theirs, processor, question, images, 5) for question, _, images in ROWS[:4]]
    options = {"max_new_tokens": 5, "skip_special_tokens": True}
    assert run.generate(held_out, **options) == expected
    assert run.generate("What is it?", image=SMALL, **options) == expected[3]
    assert run.generate([turn("user", *shown(SMALL), "What is it?")], **options) == expected[3]
    samples = run.samples[run.samples.step == 3]
    assert samples.answer.tolist() == run.generate(held_out, max_new_tokens=5)
    assert samples.prompt.tolist()[3] == "[in memory] What is it?"


def test_pairs_and_rollouts_see_their_pictures(saved, tmp_path):
    folder, theirs, processor = saved("idefics3")
    other = picture(70, 40, 5)  # It has the same tokens as WIDE.
    pairs = [
        {"prompt": "What?", "chosen": "Tiles.", "rejected": "No.", "image": each}
        for each in (WIDE, other, None)
    ]
    data = lk.Data(pairs, prompt="prompt", chosen="chosen", rejected="rejected")
    experiment = lk.Experiment(folder, data, layout=lk.Layout(shard=2), batch_size=3, steps=2, lr=0.01)
    with lk.Trainer(experiment, tmp_path / "run", device="cpu") as trainer:
        rows = trainer.sample(
            [{"prompt": "What?", "image": each} for each in (WIDE, other, None)], n=2, max_new_tokens=4
        )
        for row, again in zip(rows.itertuples(), trainer.logprobs(rows), strict=True):
            pictures = [row.prompt["image"]] if row.prompt["image"] else []
            inputs = their_inputs(
                processor, [turn("user", *shown(*pictures), "What?")], add_generation_prompt=True
            )
            first = theirs(**inputs).logits[0, -1].log_softmax(-1)[row.token_ids[0]].item()
            toy.assert_matches(row.logprobs[0], first, 1e-5)
            toy.assert_matches(again, row.logprobs, 1e-5)
        # Every margin is zero at the start only if each pair has the reference of its own picture.
        toy.assert_matches(trainer.train(1).loss[0].item(), np.log(2).item(), 1e-6)
        assert trainer.step(rows.assign(advantage=[1, -1] * 3))["grad_norm"] > 0


def shapes(count, seed):
    """Coloured shapes, with answers in a form that the model doesn't know."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        colour, shape = rng.choice(["red", "green", "blue"]), rng.choice(["ellipse", "rectangle"])
        image, (x, y) = Image.new("RGB", (128, 128), "white"), rng.integers(8, 56, 2)
        getattr(ImageDraw.Draw(image), shape)((x, y, x + 64, y + 64), fill=str(colour))
        name = "disc" if shape == "ellipse" else "box"
        rows.append({"question": "Tag it.", "answer": f"{colour}/{name}", "image": image})
    return rows


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_real_smolvlm_learns_and_exports(train, tmp_path):
    name, held_out = "HuggingFaceTB/SmolVLM-256M-Instruct", shapes(4, 1)
    model = lk.Pretrained(name, processor_options={"do_image_splitting": False})
    data = lk.Data(shapes(32, 0), held_out, prompt="question", response="answer")
    run = train(lk.Experiment(model, data, layout=lk.Layout(shard=2), batch_size=2, steps=16, lr=1e-3))
    before, after = run.evaluate(weights="base")["loss"], run.evaluate()["loss"]
    answers = run.generate(held_out[:2], max_new_tokens=8)
    print(before, after, answers, [row["answer"] for row in held_out])
    assert after < before / 4
    auto, adapter = transformers.AutoModelForImageTextToText, run.export(tmp_path / "adapter")
    merged = run.export(tmp_path / "merged", merge=True)
    for folder, theirs in (
        (adapter, peft.PeftModel.from_pretrained(auto.from_pretrained(name, dtype=torch.float32), adapter)),
        (merged, auto.from_pretrained(merged, dtype=torch.float32)),
    ):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        assert [
            their_answer(theirs, processor, "Tag it.", [row["image"]], 8) for row in held_out[:2]
        ] == answers
