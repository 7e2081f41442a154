"""Picture classification, against transformers, PEFT and one process."""

import functools

import datasets
import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from prepared_data import prepare
from tiers import only_in_full
from tiny_media_models import COLOURS, VISION, tiny_vision_model, write_colours

import lorakit as lk
from lorakit.api.export import whole_model

COLUMNS = {"image": "image", "label": "label"}
Classifier = transformers.AutoModelForImageClassification


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return functools.cache(lambda family: tiny_vision_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    return lk.Data(write_colours(folder / "train", 5), write_colours(folder / "test", 3, seed=1), **COLUMNS)


def experiment(model, data, **settings):
    usual = {"lora": lk.LoRA(rank=4), "layout": lk.Layout(shard=2), "steps": 12, "batch_size": 5, "lr": 2e-2}
    return lk.Experiment(model, data, **usual | settings)


@pytest.fixture(scope="module")
def run(vision, colours, tmp_path_factory):
    return lk.train(experiment(vision("vit"), colours), tmp_path_factory.mktemp("run"), device="cpu")


def held_out(data):
    rows = lk.Data(data.eval, **COLUMNS).rows()
    return [str(file) for file in rows["image"]], rows["label"].tolist()


def check_exports(run, base, files, folder):
    """Both exports have the run's logits in transformers and PEFT, and its labels in a pipeline."""
    import peft

    adapter, merged = run.export(folder / "adapter"), run.export(folder / "merged", merge=True)
    config = transformers.AutoConfig.from_pretrained(adapter / "classifier_config.json")
    new_head = {
        "id2label": config.id2label,
        "problem_type": config.problem_type,
        "ignore_mismatched_sizes": True,
    }
    models = [
        Classifier.from_pretrained(merged),
        peft.PeftModel.from_pretrained(Classifier.from_pretrained(base, **new_head), adapter),
    ]
    pictures = [Image.open(file) for file in files]
    inputs = transformers.AutoImageProcessor.from_pretrained(adapter)(pictures, return_tensors="pt")
    with torch.no_grad():
        expected = run.model()(**inputs).logits
        for model in models:
            torch.testing.assert_close(model.eval()(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    labels = run.predict(files)
    assert [config.id2label[number] for number in expected.argmax(-1).tolist()] == labels
    for pipeline in (
        transformers.pipeline("image-classification", str(merged)),
        transformers.pipeline("image-classification", str(adapter), model_kwargs=new_head),
    ):
        assert [found[0]["label"] for found in pipeline(files)] == labels


def test_the_run_learns_and_its_loss_is_that_of_transformers(run, vision, colours):
    files, labels = held_out(colours)
    processor, model = transformers.AutoImageProcessor.from_pretrained(vision("vit")), run.model()
    inputs = processor([Image.open(file) for file in files], return_tensors="pt")
    loss = model(**inputs, labels=torch.tensor([model.config.label2id[label] for label in labels])).loss
    assert run.evaluate() == pytest.approx({"loss": loss.item(), "accuracy": 1, "examples": 9}, abs=1e-5)
    assert run.evaluate(weights="base")["loss"] > 2 * loss.item()


def test_predict_takes_one_picture_or_many_in_any_form(run, colours):
    files, labels = held_out(colours)
    picture = Image.open(files[-1])
    forms = [picture, np.array(picture), {"Image": files[-1]}, {"path": files[-1], "bytes": None}]
    assert [run.predict(form) for form in forms[:2]] == ["red"] * 2
    assert run.predict([*files, *forms]) == labels + ["red"] * 4
    assert run.predict(np.stack([np.array(picture)] * 2)) == ["red"] * 2
    with pytest.raises(lk.DataError, match=r"can't read gone\.png"):
        run.predict([files[0], "gone.png"])


def test_exports_give_the_same_answers(run, vision, colours, tmp_path):
    check_exports(run, vision("vit"), held_out(colours)[0], tmp_path)


@pytest.mark.parametrize("family", ["resnet", *only_in_full(*sorted(VISION.keys() - {"resnet"}))])
def test_two_ranks_train_as_one_process_does(family, vision, colours):
    parity = lk.verify(experiment(vision(family), colours), steps=2, device="cpu")
    assert parity, parity.first_mismatch


@pytest.mark.full
@pytest.mark.parametrize("family", sorted(VISION.keys() - {"vit"}))
def test_each_familys_exports_give_the_same_answers(family, vision, colours, train, tmp_path):
    run = train(experiment(vision(family), colours, steps=3))
    assert any("lora_B" in name and tensor.any() for name, tensor in run.adapter().items())
    check_exports(run, vision(family), held_out(colours)[0], tmp_path)


@pytest.mark.parametrize(
    ("names", "is_kept"), [(["cat", "dog", "eel"], False), (["red", "blue", "green"], True)]
)
def test_a_head_of_the_same_size_is_kept_only_for_the_same_labels(names, is_kept, colours, tmp_path):
    base = tiny_vision_model("vit", tmp_path, num_labels=3, id2label=dict(enumerate(names)))
    stored = Classifier.from_pretrained(base).classifier.weight
    model = whole_model(experiment(base, colours, seed=5), prepare(colours, model=base).task, None)
    assert torch.equal(model.classifier.weight, stored) == is_kept
    assert list(model.config.id2label.values()) == (names if is_kept else sorted(COLOURS))


def test_a_dataset_keeps_its_class_names_and_rows_may_have_several_labels(vision):
    pictures = [Image.new("RGB", (8, 8), colour) for colour in COLOURS.values()]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["z", "y", "x"]))
    dataset = datasets.Dataset.from_dict({"image": pictures, "label": [2, 0, 1]}, features)
    assert prepare(lk.Data(dataset, **COLUMNS), model=vision("vit")).task.encoder.labels == ["z", "y", "x"]
    rows = [{"image": pictures[0], "label": labels} for labels in (["x", "y"], [], ["y"])]
    prepared = prepare(lk.Data(rows, **COLUMNS), model=vision("vit"))
    batch = prepared.task.objective.collate([prepared.train[index] for index in range(3)])
    assert batch["labels"].tolist() == [[1, 1], [0, 0], [0, 1]]


def test_every_subfolder_is_a_class_and_a_stray_file_is_none(vision, tmp_path):
    for name in ("bullet train/a.png", "test tube/b.png", "cat/c.png", "stray.png"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (40, 30)).save(tmp_path / "in" / name)
    preview = lk.Data(tmp_path / "in", **COLUMNS).preview(vision("vit"))
    assert [example[-1].text for example in preview.examples] == ["bullet train", "cat", "test tube"]
    assert "[a.png: 40 x 30] → ⟦bullet train⟧" in repr(preview) and "<img" in preview._repr_html_()
    assert preview.notes == [f"1 of 4 rows in {tmp_path / 'in'} was left out as empty (stray.png)."]


def test_a_damaged_picture_is_named_before_training(vision, tmp_path):
    file = write_colours(tmp_path / "in", 1) / "red/0.png"
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(lk.DataError, match=r"can't read .*red/0\.png"):
        lk.Data(tmp_path / "in", **COLUMNS).preview(vision("vit"))


@pytest.mark.parametrize("name", ["tiny-decoder", "tiny-diffusion"])
def test_a_model_that_is_no_classifier_of_pictures_is_refused(name, colours):
    with pytest.raises(lk.ConfigError, match=r"(llama|diffusers) model, which lorakit can't train"):
        colours.preview(lk.bundled(name))


def test_a_plan_counts_a_pictures_activations(vision):
    memory = lk.plan(vision("vit"), lk.LoRA(), lk.Layout(shard=2)).data
    assert memory.loc[memory["kind"] == "activations", "bytes"].min() > 0


@pytest.mark.full
def test_predict_works_where_the_model_cant_stay_gathered(run, colours, never_gathered):
    files, labels = held_out(colours)
    assert run.predict(files[:1]) == labels[:1]


@pytest.mark.full
def test_a_toml_file_in_bf16_resumes_to_the_same_weights(vision, colours, train, tmp_path):
    experiment(vision("resnet"), colours, steps=4, precision="bf16").save(tmp_path / "exp.toml")
    loaded = lk.Experiment.load(tmp_path / "exp.toml")
    with lk.Trainer(loaded, tmp_path / "resumed", device="cpu") as trainer:
        trainer.train(2)
    resumed, whole = train(loaded, "resumed", resume=True), train(loaded, "whole")
    torch.testing.assert_close(resumed.adapter(), whole.adapter(), rtol=0, atol=0)
    assert resumed.predict(held_out(colours)[0][0]) in COLOURS


@pytest.mark.full
@pytest.mark.slow
def test_the_real_vit_learns_shapes(train, tmp_path):
    name, random = "google/vit-base-patch16-224", np.random.default_rng(0)
    for side, count in (("train", 8), ("test", 2)):
        for shape, corners in (("triangle", 3), ("square", 4), ("circle", 40)):
            (tmp_path / side / shape).mkdir(parents=True)
            for number in range(count):
                picture, colour = (
                    Image.new("RGB", (96, 96), "white"),
                    tuple(random.integers(0, 200, 3).tolist()),
                )
                circle = (*random.integers(38, 58, 2).tolist(), int(random.integers(24, 36)))
                ImageDraw.Draw(picture).regular_polygon(circle, corners, random.uniform(0, 360), colour)
                picture.save(tmp_path / side / shape / f"{number}.png")
    data = lk.Data(tmp_path / "train", tmp_path / "test", **COLUMNS)
    run = train(experiment(name, data, steps=4, batch_size=6, lr=3e-3))
    before, after = run.evaluate(weights="base"), run.evals.iloc[-1]
    print(before, after)
    assert after["loss"] < before["loss"] / 2 and after["accuracy"] > max(before["accuracy"], 0.8)
    check_exports(run, name, held_out(data)[0][::2], tmp_path)
