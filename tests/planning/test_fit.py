"""What a run's memory plan assumes and advises. tests/gpu/test_fit.py compares it with measured bytes."""

import pytest
from tiny_models import tiny_model

import lorakit as lk
from lorakit.data.prepare import prepare
from lorakit.kernels import sliced_mlp
from lorakit.planning import fit

ROWS = [{"text": letter * 60, "label": letter < "e"} for letter in "abcdefgh"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("model"), intermediate_size=2048)


def planned(model, columns, **settings):
    data = lk.Data(ROWS, **columns)
    experiment = lk.Experiment(model, data, layout=lk.Layout(recompute=True), **settings)
    return experiment, prepare(experiment, data)


@pytest.mark.parametrize(
    ("columns", "compile", "is_sliced"),
    [
        ({"text": "text"}, False, True),
        ({"text": "text"}, True, False),
        ({"text": "text", "label": "label"}, False, False),
    ],
)
def test_plan_counts_on_sliced_mlps_only_where_a_run_slices_them(
    columns, compile, is_sliced, model, monkeypatch
):
    experiment, prepared = planned(model, columns, compile=compile)
    work = fit._workload(experiment, prepared)
    whole = fit.Costs(work, experiment.layout).peak()
    monkeypatch.setattr(sliced_mlp, "SLICE_TOKENS", 16)
    assert (fit.Costs(work, experiment.layout).peak() < whole) == is_sliced


@pytest.mark.parametrize(("slice_tokens", "is_advised"), [(16, True), (4096, False)])
def test_advice_is_not_to_compile_only_if_that_saves_memory(slice_tokens, is_advised, model, monkeypatch):
    monkeypatch.setattr(sliced_mlp, "SLICE_TOKENS", slice_tokens)
    experiment, prepared = planned(model, {"text": "text"}, compile=True)
    remedies = fit._remedies(
        experiment, prepared, fit._workload(experiment, prepared), experiment.layout, True
    )
    assert ("compile=False" in [change for change, _, _ in remedies]) == is_advised


def test_plan_for_prompts_alone_allows_for_their_answers(model):
    experiment, prepared = planned(model, {"prompt": "text"})
    assert fit._workload(experiment, prepared).trace.head.tokens == prepared.longest + 128
