import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from prepared_data import prepare

import lorakit as lk


def task_data(name):
    return lk.Data(lk.bundled("task") / f"{name}.jsonl", prompt="prompt", response="response")


def test_samples_are_what_their_script_writes(tmp_path):
    subprocess.run(
        [sys.executable, Path(__file__).parents[2] / "scripts/make_samples.py", tmp_path], check=True
    )
    files = [file.relative_to(tmp_path) for file in tmp_path.rglob("*.*")]
    assert len(files) == 5
    for file in files:
        assert (tmp_path / file).read_text() == lk.bundled(str(file)).read_text()


def test_model_is_small_and_no_held_out_answer_is_in_the_training_file():
    assert sum(file.stat().st_size for file in lk.bundled("tiny-decoder").iterdir()) < 2_000_000
    assert not set(task_data("train").rows()["response"]) & set(task_data("test").rows()["response"])


@pytest.mark.full
@pytest.mark.parametrize("seed", range(5))
def test_tiny_decoder_does_its_task_only_once_peft_has_adapted_it(build, seed):
    import peft
    import transformers

    pretrained, held_out = lk.Pretrained(lk.bundled("tiny-decoder")), task_data("test").rows()
    prepared = prepare(task_data("train"), model=pretrained)
    task, model = prepared.task, build(prepared.task, pretrained)

    def exact_match():
        return (
            held_out["response"] == task.objective.answer(model, held_out["prompt"], max_new_tokens=12)
        ).mean()

    assert exact_match() < 0.1
    torch.manual_seed(seed)
    peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-3, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 10, 100)
    for indices in torch.randperm(len(prepared.train)).split(16)[:100]:
        model(**task.objective.collate([prepared.train[index] for index in indices.tolist()])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert exact_match() > 0.9


@pytest.fixture(scope="module")
def diffusion_script():
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts/pretrain_tiny_diffusion.py"))


def test_sketches_are_what_their_script_draws(diffusion_script, tmp_path):
    from PIL import Image

    diffusion_script["write_sketches"](tmp_path)
    pictures = sorted(lk.bundled("sketches").glob("*.png"))
    assert len(pictures) == 24
    for picture in pictures:
        assert Image.open(picture).tobytes() == Image.open(tmp_path / picture.name).tobytes()
        caption = picture.with_suffix(".txt")
        assert caption.read_text() == (tmp_path / caption.name).read_text()


def test_tiny_diffusion_draws_the_colour_and_shape_of_each_caption(diffusion_script):
    import diffusers

    colours, captions = diffusion_script["COLOURS"], diffusion_script["CAPTIONS"]
    share_of_bounding_box = {"triangle": 1 / 2, "circle": torch.pi / 4, "square": 1}

    def describe(picture):
        coloured = picture.amax(0) - picture.amin(0) > 0.3
        share = coloured.sum() / (coloured.any(0).sum() * coloured.any(1).sum())
        mean = 255 * picture[:, coloured].mean(1)
        colour = min(colours, key=lambda name: mean.dist(torch.tensor(colours[name])))
        shape = min(share_of_bounding_box, key=lambda name: abs(share_of_bounding_box[name] - share))
        return f"a {colour} {shape}"

    pipeline = diffusers.DiffusionPipeline.from_pretrained(lk.bundled("tiny-diffusion"))
    generator = torch.Generator().manual_seed(0)
    pictures = pipeline(captions, num_inference_steps=10, generator=generator, output_type="pt").images
    assert pictures.shape == (12, 3, 32, 32)
    assert pictures.dtype == torch.float32
    assert [describe(picture) for picture in pictures] == captions
