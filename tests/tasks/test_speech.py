"""Speech recognition, against transformers, PEFT, jiwer and one process."""

import functools
import itertools
import sys

import jiwer
import numpy as np
import pytest
import torch
import transformers
from prepared_data import prepare, restored
from tiny_media_models import PITCHES, POSITIONS, SECONDS, tiny_whisper, tones, write_sound

import lorakit as lk
from lorakit.tasks import media

COLUMNS = {"audio": "audio", "text": "text"}
TEXTS = [" ".join(words) for count in (1, 2) for words in itertools.product(PITCHES, repeat=count)]
HELD_OUT = ["a", "(c)", "b a", "a (c) b (c)", "b b a"]
Whisper = transformers.WhisperForConditionalGeneration


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return functools.cache(lambda **settings: tiny_whisper(tmp_path_factory.mktemp("whisper"), **settings))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for side, texts in (("train", TEXTS), ("test", HELD_OUT)):
        (folder / side).mkdir()
        lines = ["file_name,text,spoken in,speaker"]
        for number, text in enumerate(texts):
            write_sound(folder / side / f"{number}.flac", tones(text, 22_050), 22_050)
            lines.append(f"{number}.flac,{text},{('French', 'de')[number % 2]},{number}")
        (folder / side / "metadata.csv").write_text("\n".join(lines))
    return folder


def experiment(model, folder, language="french", **settings):
    data = lk.Data(folder / "train", folder / "test", language=language, **COLUMNS)
    usual = {"lora": lk.LoRA(rank=8), "layout": lk.Layout(shard=2), "steps": 30, "batch_size": 5, "lr": 1e-2}
    return lk.Experiment(model, data, **usual | settings)


@pytest.fixture(scope="module")
def base(whisper):
    """Its LayerDrop would make the ranks skip different layers."""
    return whisper(encoder_layerdrop=0.5, decoder_layerdrop=0.5, apply_spec_augment=True, mask_time_length=2)


@pytest.fixture(scope="module")
def run(base, folder, tmp_path_factory):
    exp = experiment(base, folder, samples=2, grade=lambda answer, row: int(row["speaker"]))
    return lk.train(exp, tmp_path_factory.mktemp("run"), device="cpu")


def held_out(folder):
    return sorted((folder / "test").glob("*.flac"))


def rows_of(*texts, **columns):
    return [{"audio": tones("a"), "text": text, **columns} for text in texts]


def tokens_of(data, model):
    return [
        "".join(token.text for token in example if token.loss) for example in data.preview(model).examples
    ]


def check_exports(run, base, files, folder):
    """Both exports transcribe as the run does, in transformers, in PEFT and in a pipeline."""
    import peft

    adapter, merged = run.export(folder / "adapter"), run.export(folder / "merged", merge=True)
    clips, expected = [media.read_sound(file, 16_000, 480_000) for file in files], run.generate(files)
    processor = transformers.AutoProcessor.from_pretrained(adapter)
    inputs = processor(clips, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)
    settings = transformers.GenerationConfig.from_pretrained(adapter)
    with_peft = peft.PeftModel.from_pretrained(
        Whisper.from_pretrained(base, generation_config=settings), adapter
    )
    for model in (Whisper.from_pretrained(merged), with_peft):
        texts = processor.batch_decode(model.generate(**inputs), skip_special_tokens=True)
        assert [" ".join(text.split()) for text in texts] == expected
    for export, options in ((merged, {}), (adapter, {"generation_config": settings})):
        pipeline = transformers.pipeline("automatic-speech-recognition", str(export), **options)
        assert [" ".join(found["text"].split()) for found in pipeline(clips)] == expected


def test_the_loss_is_that_of_transformers_on_its_own_labels(run, base, folder):
    processor, model = transformers.AutoProcessor.from_pretrained(base), run.model()
    processor.tokenizer.set_prefix_tokens(language="french", task="transcribe")
    prefix = processor.tokenizer.convert_tokens_to_ids(["<|fr|>", "<|transcribe|>", "<|notimestamps|>"])
    total = count = 0
    for file, text in zip(held_out(folder), HELD_OUT, strict=True):
        inputs = processor(media.read_sound(file, 16_000, 16_000), sampling_rate=16_000, return_tensors="pt")
        labels = prefix + processor.tokenizer(text).input_ids[4:]
        total += model(**inputs, labels=torch.tensor([labels])).loss.item() * len(labels)
        count += len(labels)
    assert run.evals["loss"].iloc[-1] == pytest.approx(total / count, rel=1e-5)


def test_the_error_rate_is_all_errors_over_all_words(run, folder):
    answers, wer = run.generate(held_out(folder)), run.evals["wer"].iloc[-1]
    rates = [jiwer.wer(*pair) for pair in zip(HELD_OUT, answers, strict=True)]
    assert wer == pytest.approx(np.average(rates, weights=[len(text.split()) for text in HELD_OUT]))
    assert wer != pytest.approx(np.mean(rates))
    assert wer < run.evaluate(weights="base")["wer"]


@pytest.mark.parametrize(("bracket", "is_in_transcripts"), [("(", True), ("[", False)])
def test_a_suppressed_token_is_allowed_if_the_transcripts_have_it(bracket, is_in_transcripts, run, base):
    token = transformers.AutoTokenizer.from_pretrained(base).convert_tokens_to_ids(bracket)
    answer = run.generate(tones("a"), max_new_tokens=1, sequence_bias=[[[token], 100.0]])
    assert (answer == bracket) == is_in_transcripts


def test_samples_and_grade_get_the_held_out_clips(run, folder):
    assert run.samples[["prompt", "expected"]].to_numpy().tolist() == [["0.flac", "a"], ["1.flac", "(c)"]]
    assert run.samples["answer"].tolist() == run.generate(held_out(folder)[:2])
    assert run.evals["grade"].iloc[-1] == 2


def test_generate_takes_one_clip_or_many_in_any_form(run, folder):
    file = held_out(folder)[1]
    answer, samples = run.generate(file), media.read_sound(file, 16_000, 16_000)
    assert isinstance(answer, str) and run.generate(samples) == answer
    forms = [str(file), {"Audio": file}, {"array": samples, "sampling_rate": 16_000}, file.read_bytes()]
    assert run.generate(forms) == [answer] * 4
    assert run.generate(file, max_new_tokens=1) == answer[0]
    with pytest.raises(lk.DataError, match="longer than the 1 seconds"):
        run.generate([file, tones("a", seconds=SECONDS + 0.1)])
    with pytest.raises(lk.ConfigError, match="neither a language"):
        run.generate(file, language="elvish")


def test_exports_give_the_same_answers(run, base, folder, tmp_path):
    check_exports(run, base, held_out(folder), tmp_path)


@pytest.mark.parametrize("language", ["French", "fr", "fr-CA", "spoken in"])
def test_a_language_is_a_name_a_code_or_a_column(language, whisper):
    data = lk.Data(rows_of(" a\n b ", Spoken_In="french"), language=language, **COLUMNS)
    assert tokens_of(data, whisper()) == ["<|fr|><|transcribe|><|notimestamps|>a b<|endoftext|>"]
    assert "[in memory: 0.2 s] → <|startoftranscript|>⟦" in repr(data.preview(whisper()))


@pytest.mark.parametrize("language", [None, "English"])
def test_a_model_for_english_alone_has_no_token_for_it(language, whisper):
    data, model = lk.Data(rows_of("a"), language=language, **COLUMNS), whisper(multilingual=False)
    assert tokens_of(data, model) == ["<|notimestamps|>a<|endoftext|>"]
    assert data.preview(model).notes == []


def test_a_clip_with_no_language_trains_in_the_one_that_transformers_detects(whisper, folder, tmp_path):
    def language_loss(model, batch):
        detected = model.detect_language(batch["input_features"], generation_config=settings)
        return model(**batch).loss * 0 + (detected != batch["labels"][:, 0]).float().mean()

    settings = transformers.GenerationConfig.from_pretrained(whisper())
    exp = experiment(whisper(), folder, None, layout=lk.Layout(), loss=language_loss, steps=1, batch_size=12)
    assert "<|the detected language|><|transcribe|>" in tokens_of(exp.data, whisper())[0]
    assert lk.train(exp, tmp_path, device="cpu").metrics["loss"].tolist() == [0]


def test_a_clip_that_is_too_long_is_left_out(whisper):
    rows = [{"audio": tones("a", seconds=seconds), "text": "a"} for seconds in (SECONDS, SECONDS + 0.01)]
    prepared = prepare(lk.Data(rows, language="en", **COLUMNS), model=whisper())
    assert prepared.train.rows.tolist() == [0]
    assert prepared.notes == [
        "1 of 2 rows in the training data was left out as too long for the model (row 1).",
        "In 1 of 2 rows in the training data (row 1), the clip is longer than 1 seconds.",
    ]


def test_a_transcript_past_the_decoders_limit_is_cut_and_doesnt_end(whisper):
    data = lk.Data(rows_of("a" * (POSITIONS - 4), "a" * 50), language="en", **COLUMNS)
    prefix = "<|en|><|transcribe|><|notimestamps|>"
    assert tokens_of(data, whisper()) == [f"{prefix}{'a' * 20}<|endoftext|>", f"{prefix}{'a' * 21}"]
    prepared = prepare(data, model=whisper())
    batch = restored(prepared.task, whisper()).objective.collate([prepared.train[1]])
    assert batch["labels"].shape == batch["decoder_input_ids"].shape == (1, POSITIONS)


def test_what_cant_work_is_refused_by_name(whisper, tmp_path, monkeypatch):
    transformers.Wav2Vec2Config().save_pretrained(tmp_path / "ctc")
    (tiny_whisper(tmp_path / "old") / "generation_config.json").unlink()
    for model, language, message in [
        (tmp_path / "ctc", "en", "is a wav2vec2 model"),
        (tmp_path / "old", "en", r"no generation_config\.json"),
        (whisper(multilingual=False), "fr", "knows only English"),
        (whisper(), "frensh", r"row 0: 'frensh' is neither a language .* Nearest: french"),
        (lk.Pretrained(whisper(), processor_options={"chunk_length": 2}), "en", "spectrograms of shape"),
        (lk.Pretrained(whisper(), add_tokens=["<x>"]), "en", "Leave add_tokens out"),
    ]:
        with pytest.raises(lk.ConfigError, match=message):
            lk.Data(rows_of("a"), language=language, **COLUMNS).preview(model)
    monkeypatch.setitem(sys.modules, "jiwer", None)
    with pytest.raises(lk.DataError, match=r"lorakit\[audio\]"):
        lk.Data(rows_of("a"), **COLUMNS).preview(whisper())


def test_a_plan_counts_a_clips_activations(whisper):
    memory = lk.plan(whisper(), lk.LoRA(), lk.Layout(shard=2)).data
    assert memory.loc[memory["kind"] == "activations", "bytes"].min() > 0


@pytest.mark.full
@pytest.mark.parametrize("language", [None, "spoken in"])
def test_two_ranks_train_as_one_process_does(language, whisper, folder):
    parity = lk.verify(experiment(whisper(), folder, language), steps=2, device="cpu")
    assert parity, parity.first_mismatch


@pytest.mark.full
def test_the_error_rate_is_the_same_in_every_layout(whisper, folder, train):
    layouts = [lk.Layout(), lk.Layout(replicate=2), lk.Layout(shard=2, recompute=True)]
    exp = experiment(whisper(), folder, "spoken in", steps=6, micro_batch_size=2, best="min wer")
    evals = [train(exp.replace(layout=each), str(at)).evals.iloc[-1] for at, each in enumerate(layouts)]
    assert len({row["wer"] for row in evals}) == 1
    assert [row["loss"] for row in evals] == pytest.approx([evals[0]["loss"]] * 3, rel=1e-3)


@pytest.mark.full
def test_the_error_rate_is_the_same_where_the_model_cant_stay_gathered(run, never_gathered):
    assert run.evaluate()["wer"] == run.evals["wer"].iloc[-1]


@pytest.mark.full
@pytest.mark.parametrize("multilingual", [True, False])
def test_a_toml_file_in_bf16_resumes_to_the_same_weights(multilingual, whisper, folder, train, tmp_path):
    model, files = whisper(multilingual=multilingual, apply_spec_augment=True), held_out(folder)
    exp = experiment(model, folder, None, steps=4, precision="bf16", samples=[str(files[0])])
    exp.save(tmp_path / "exp.toml")
    loaded = lk.Experiment.load(tmp_path / "exp.toml")
    with lk.Trainer(loaded, tmp_path / "resumed", device="cpu") as trainer:
        trainer.train(2)
    resumed, whole = train(loaded, "resumed", resume=True), train(loaded, "whole")
    torch.testing.assert_close(resumed.adapter(), whole.adapter(), rtol=0, atol=0)
    assert whole.samples["answer"].tolist() == resumed.generate(files[:1])


@pytest.mark.full
def test_a_trainer_steps_on_rows_of_clips(whisper, folder, tmp_path):
    with lk.Trainer(experiment(whisper(), folder), tmp_path, device="cpu") as trainer:
        losses = [trainer.step(rows_of("a", "a"))["loss"] for _ in range(3)]
        assert losses[-1] < losses[0]
        assert isinstance(trainer.generate(tones("a"), num_beams=2), str)
        assert len(set(trainer.generate([tones("a")] * 4, do_sample=True))) > 1
        with pytest.raises(lk.DataError, match="row 0 is too long for the model"):
            trainer.step([{"audio": tones("a", seconds=2), "text": "a"}])


@pytest.mark.full
@pytest.mark.slow
def test_the_real_whisper_learns_radio_calls(train, tmp_path):
    name, calls = "openai/whisper-tiny", lk.bundled("radio-calls")
    data = lk.Data(calls, eval=0.1, language="en", **COLUMNS)
    exp = lk.Experiment(name, data, layout=lk.Layout(shard=2), steps=8, batch_size=2, lr=3e-3, samples=4)
    run = train(exp)
    before, after = run.evaluate(weights="base"), run.evals.iloc[-1]
    print(before, after, run.samples)
    assert after["loss"] < before["loss"] / 2 and after["wer"] < before["wer"] / 2
    check_exports(run, name, [calls / file for file in run.samples["prompt"][:2]], tmp_path)
