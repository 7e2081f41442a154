"""Diffusion runs: layouts, the cache, samples, resuming, and the tools around them."""

import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from tiers import only_in_full
from tiny_pipelines import PIPELINES

import lorakit as lk
from lorakit.errors import ConfigError, DataError
from lorakit.storage.cache import cache_folder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]
QUICK = {"num_inference_steps": 2}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Seven squares, two wide pictures, and a tall one that is alone in its bucket."""
    folder, generator = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for number, size in enumerate([(40, 40)] * 7 + [(40, 90)] * 2 + [(90, 40)]):
        Image.fromarray(generator.integers(0, 256, (*size, 3), np.uint8)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"a {'very ' * (number % 3)}red circle")
    return folder


def experiment_on(pipeline, pictures, **settings):
    data = lk.Data(
        pictures,
        eval=pictures / "0.png",
        image="image",
        caption="caption",
        resolution=32,
        caption_dropout=0.3,
    )
    defaults = {"steps": 4, "batch_size": 5, "lr": 1e-2, "ema": 0.9, "layout": lk.Layout(shard=2)}
    return lk.Experiment(pipeline, data, **defaults | settings)


@pytest.fixture(scope="module")
def experiment(pictures):
    settings = {"samples": ["a red circle"], "sample_options": QUICK, "eval_every": 2, "save_every": 2}
    return experiment_on(lk.bundled("tiny-diffusion"), pictures, ema_snapshots=2, best="min loss", **settings)


@pytest.fixture(scope="module")
def run(experiment, tmp_path_factory):
    return lk.train(experiment, tmp_path_factory.mktemp("diffusion") / "run", device="cpu", quiet=True)


def test_one_process_without_samples_or_whole_batches_gets_the_same_losses(run, experiment, train):
    alone = train(experiment.replace(layout=lk.Layout(replicate=1), micro_batch_size=1, samples=0))
    assert list(alone.metrics["loss"]) == pytest.approx(list(run.metrics["loss"]), rel=1e-4)
    assert list(alone.evals["loss"]) == pytest.approx(list(run.evals["loss"]), rel=1e-4)


def test_every_picture_trains_once_in_an_epoch(run):
    assert list(run.metrics["tokens"]) == [5, 4, 5, 4]


def test_samples_are_what_generate_draws_with_those_weights(run):
    samples = run.samples.set_index(["step", "weights"])["file"]
    assert list(samples.index) == [(2, "live"), (2, "ema"), (4, "live"), (4, "ema")]
    drawn = {name: np.array(run.generate("a red circle", weights=name, **QUICK)) for name in ("live", "ema")}
    for name, picture in drawn.items():
        np.testing.assert_array_equal(np.array(Image.open(run.path / samples[4, name])), picture)
    assert (drawn["live"] != drawn["ema"]).any()


def test_a_runs_samples_are_not_read_as_training_pictures(run):
    Image.new("RGB", (32, 32)).save(run.path.parent / "photo.png")
    assert [each.name for each in lk.Data(run.path.parent, image="image").rows()["image"]] == ["photo.png"]


def test_the_base_draws_what_the_stock_pipeline_draws(run):
    import diffusers

    pipeline = diffusers.DiffusionPipeline.from_pretrained(lk.bundled("tiny-diffusion"))
    options = {"negative_prompt": "a blue square", "guidance_scale": 3, **QUICK}
    theirs = pipeline("a red circle", generator=torch.Generator().manual_seed(7), **options).images[0]
    ours = run.generate("a red circle", weights="base", seed=7, **options)
    np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), atol=1)


def test_a_reopened_run_repeats_its_held_out_loss(run):
    reopened = lk.Run(run.path)
    assert reopened.evaluate()["loss"] == pytest.approx(run.evals.query("weights == 'live'")["loss"].iloc[-1])
    assert np.isfinite(reopened.ema_widths([0.1]).data["loss"]).all()


def test_a_trainer_resumes_exactly_and_steps_on_new_pictures(run, experiment, pictures, tmp_path):
    with lk.Trainer(experiment, tmp_path / "run", device="cpu", quiet=True) as trainer:
        trainer.train(2)
    with lk.Trainer(experiment, tmp_path / "run", device="cpu", quiet=True, resume=True) as trainer:
        for file in (*cache_folder().glob("*.latents"), *cache_folder().glob("*.text")):
            file.unlink()  # The cache may be trimmed at any time.
        trainer.train(2)
        assert list(lk.Run(tmp_path / "run").metrics["loss"]) == list(run.metrics["loss"])
        before = np.array(trainer.generate("a red circle", **QUICK))
        trainer.step([{"image": Image.new("RGB", (50, 50), "red"), "caption": "a new caption"}], lr=0.1)
        assert (np.array(trainer.generate("a red circle", **QUICK)) != before).any()


def test_latents_and_captions_are_found_again_by_content(pictures, tmp_path, train):
    pipeline = shutil.copytree(lk.bundled("tiny-diffusion"), tmp_path / "pipeline")
    first = train(experiment_on(pipeline, pictures, steps=1))
    # The encoders' weights become unreadable, and keep the size and the time that identify them.
    for file in (*pipeline.glob("vae/*.safetensors"), *pipeline.glob("text_encoder/*.safetensors")):
        shutil.copy2(file, kept := tmp_path / "kept")
        file.write_bytes(bytes(file.stat().st_size))
        shutil.copystat(kept, file)
    second = train(experiment_on(pipeline, shutil.copytree(pictures, tmp_path / "moved"), steps=1), "second")
    assert list(second.metrics["loss"]) == list(first.metrics["loss"])


@pytest.mark.parametrize("name", ["z-image", *only_in_full("flux", "sdxl", "qwen-image")])
def test_recomputation_under_fsdp_matches_one_process(name, tiny_pipelines, pictures):
    experiment = experiment_on(tiny_pipelines(name), pictures, layout=lk.Layout(shard=2, recompute=True))
    assert lk.verify(experiment, steps=2, device="cpu").ok


@pytest.mark.full
@pytest.mark.parametrize("name", [name for name in PIPELINES if name != "ddpm"])
def test_a_four_bit_base_trains_and_draws_in_bf16(name, tiny_pipelines, pictures, train):
    settings = {
        "steps": 2,
        "samples": ["a red circle"],
        "sample_options": QUICK,
        "layout": lk.Layout(shard=2, recompute=True),
    }
    whole = train(experiment_on(tiny_pipelines(name), pictures, **settings), "whole")
    base = lk.Pretrained(tiny_pipelines(name), quantize="nf4")
    narrow = train(experiment_on(base, pictures, precision="bf16", **settings))
    assert list(narrow.metrics["loss"]) == pytest.approx(list(whole.metrics["loss"]), rel=0.1)
    assert [Image.open(narrow.path / file).size for file in narrow.samples["file"]] == [(32, 32)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["flux", *only_in_full("sdxl", "qwen-image", "z-image", "wan")])
def test_gpus_train_and_draw_in_bf16(name, tiny_pipelines, pictures, gpu_ranks_of, tmp_path):
    settings = {"steps": 2, "samples": ["a red circle"], "sample_options": QUICK, "precision": "bf16"}
    run = lk.train(
        experiment_on(tiny_pipelines(name), pictures, **settings), tmp_path / "run", ranks=gpu_ranks_of(2)
    )
    assert np.isfinite(run.evals["loss"]).all()
    assert [Image.open(run.path / file).size for file in run.samples["file"]] == [(32, 32)] * 2


def test_tensor_parallelism_is_refused_before_any_step(experiment, train, tmp_path):
    with pytest.raises(ConfigError, match="tensor"):
        train(experiment.replace(layout=lk.Layout(tensor=2)))
    assert not list(tmp_path.glob("run/metrics*"))


def write_clip(file, frames):
    with av.open(str(file), "w") as clip:
        stream = clip.add_stream("mpeg4", rate=16, width=48, height=48)
        for number in range(frames):
            clip.mux(
                stream.encode(av.VideoFrame.from_image(Image.new("RGB", (48, 48), (number * 20, 0, 90))))
            )
        clip.mux(stream.encode())


def test_clips_train_in_frame_buckets_and_samples_are_clips(tiny_pipelines, tmp_path, train):
    (folder := tmp_path / "clips").mkdir()
    for frames in (1, 7, 12):
        write_clip(folder / f"{frames:02}.mp4", frames)
    data = lk.Data(folder, video="video", default_caption="a fade", resolution=32, frames=9, max_length=8)
    shown = repr(data.preview(tiny_pipelines("wan")))
    assert [count for count in range(13) if f", {count} frames]" in shown] == [1, 5, 9]
    settings = {"steps": 1, "batch_size": 3, "samples": ["a fade"], "sample_options": QUICK}
    run = train(lk.Experiment(tiny_pipelines("wan"), data, layout=lk.Layout(shard=2), **settings))
    assert list(run.metrics["tokens"]) == [3]
    assert Image.open(run.path / run.samples["file"][0]).n_frames == 9
    assert len(run.generate("a fade", num_frames=5, **QUICK)) == 5


def test_a_picture_that_is_cut_short_is_an_error_that_names_it(pictures, tmp_path, train):
    folder = shutil.copytree(pictures, tmp_path / "pictures")
    (folder / "3.png").write_bytes((folder / "3.png").read_bytes()[:2000])
    with pytest.raises(DataError, match=r"can't read .*3\.png"):
        train(experiment_on(lk.bundled("tiny-diffusion"), folder))


@pytest.mark.parametrize("name", ["sd", "flux", *only_in_full(*sorted(set(PIPELINES) - {"sd", "flux"}))])
def test_a_plan_counts_activations_that_grow_with_the_resolution(name, tiny_pipelines):
    plans = [
        lk.plan(tiny_pipelines(name), lk.LoRA(), lk.Layout(shard=2), resolution=side) for side in (32, 128)
    ]
    small, large = (plan.data.query("kind == 'activations'")["bytes"].sum() for plan in plans)
    assert 0 < small < large, plans[0].text()


def test_an_automatic_micro_batch_size_comes_from_the_plan(experiment, train, capsys):
    train(experiment.replace(micro_batch_size="auto", steps=1, samples=0, ema_snapshots=None))
    assert 'micro_batch_size="auto" is 3.' in capsys.readouterr().out


def test_an_experiment_on_pictures_survives_toml(experiment, tmp_path):
    experiment.save(tmp_path / "pictures.toml")
    loaded = lk.Experiment.load(tmp_path / "pictures.toml")
    assert (loaded.samples, loaded.sample_options) == (["a red circle"], QUICK)
    assert (loaded.data.resolution, loaded.data.caption_dropout) == (32, 0.3)


def test_an_unknown_pipeline_is_refused_with_the_known_ones(pictures, tmp_path, train):
    pipeline = shutil.copytree(lk.bundled("tiny-diffusion"), tmp_path / "pipeline")
    index = pipeline / "model_index.json"
    index.write_text(index.read_text().replace("StableDiffusionPipeline", "KolorsPipeline"))
    with pytest.raises(
        ConfigError, match=r"KolorsPipeline\. It knows StableDiffusionPipeline, .*WanPipeline"
    ):
        train(experiment_on(pipeline, pictures))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sample_options": {"num_inference_step": 2}}, "Nearest: .?num_inference_steps"),
        ({"samples": [{"caption": "a fox"}]}, "must each be a string"),
        ({"model": lk.bundled("tiny-decoder")}, "Pictures need a diffusers pipeline"),
        (
            {"data": lk.Data(["a text"], text="text"), "best": None, "eval_every": None},
            "Text needs a language model",
        ),
    ],
)
def test_settings_that_cant_work_are_refused_before_any_step(settings, message, experiment, train, tmp_path):
    with pytest.raises(ConfigError, match=message):
        train(experiment.replace(**settings))
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.full
def test_a_real_ddpm_learns_on_two_ranks(train):
    data = lk.Data(lk.bundled("sketches"), eval=0.2, image="image")
    settings = {"steps": 12, "eval_every": 4, "batch_size": 4, "lr": 2e-3, "layout": lk.Layout(shard=2)}
    run = train(lk.Experiment("google/ddpm-cifar10-32", data, **settings))
    assert run.evals["loss"].iloc[-1] < run.evaluate(weights="base")["loss"]
    unet = lk.Pretrained("google/ddpm-cifar10-32")
    assert lk.plan(unet, lk.LoRA(), lk.Layout(shard=2)).fits
