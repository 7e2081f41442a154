"""A GPU holds one base at a time, and a kernel that asks for the CPU never starts CUDA."""

import subprocess
import sys

import pytest
import torch
import toy
from tiny_models import tiny_model

import lorakit as lk

pytestmark = pytest.mark.gpu
ROWS = [{"prompt": "a", "response": "b"}, {"prompt": "c", "response": "d"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights outweigh all else in a step."""
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 12}
    return tiny_model("llama", tmp_path_factory.mktemp("model"), **sizes)


def base_bytes(model):
    return (model / "model.safetensors").stat().st_size


def experiment(model, **layout):
    data, lora = lk.Data(ROWS, prompt="prompt", response="response"), lk.LoRA(rank=1, targets=["q_proj"])
    return lk.Experiment(
        model, data, lora=lora, layout=lk.Layout(**layout), steps=1, batch_size=2, precision="fp32"
    )


def test_each_run_and_job_has_the_room_of_the_last_one(model, pretend, gpu_ranks_of, tmp_path):
    def peak_in_bases(action):
        pretend.reset_machine_peak()
        action()
        return (pretend.machine_peak() - own) / base_bytes(model)

    lk.launch(torch.cuda.empty_cache, ranks=2, device="cuda")
    own = pretend.machine_held()  # What earlier tests left in this process.
    whole = lk.train(experiment(model), tmp_path / "whole")
    assert 0.99 < (pretend.machine_held() - own) / base_bytes(model) < 1.1
    assert peak_in_bases(lambda: lk.train(experiment(model, shard=2), tmp_path / "sharded")) < 1.1
    assert peak_in_bases(lambda: lk.verify(experiment(model, shard=2), steps=1)) < 1.4
    whole.generate("a", max_new_tokens=1)
    size = base_bytes(model)
    fill = lambda: torch.empty(size, dtype=torch.uint8, device="cuda").numel()  # noqa: E731
    assert peak_in_bases(lambda: lk.launch(fill, ranks=1)) < 1.1
    whole.generate("a", max_new_tokens=1)
    assert peak_in_bases(whole.model) < 1.4


def test_second_offloaded_run_pins_no_second_base(model, pretend, gpu_ranks_of, tmp_path):
    def note_pinned(model, batch):
        import pretend_cuda

        (tmp_path / f"pinned-{lk.rank()}").write_text(str(pretend_cuda.pinned()))
        return model(batch[0]).logits.sum(), 1

    offloaded = experiment(model, shard=2, cpu_offload=True).replace(data=toy.examples(2), loss=note_pinned)
    for name in ("first", "second"):
        lk.train(offloaded, tmp_path / name)
        assert 0.49 < int((tmp_path / "pinned-0").read_text()) / base_bytes(model) < 0.55


def test_busy_ranks_are_left_alone(model, gpu_ranks_of, tmp_path):
    running = lk.train(experiment(model, shard=2).replace(steps=10**6), tmp_path / "run", wait=False)
    try:
        assert lk.launch(lk.rank, ranks=1) == [0]
        assert running.status == "running"
    finally:
        running.stop()
    assert running.wait().status == "stopped"


KERNEL = """
import sys, torch, transformers, lorakit as lk
model, folder = sys.argv[1:]
data = lk.Data([{"prompt": "a", "response": "b"}], prompt="prompt", response="response")
exp = lk.Experiment(model, data, steps=1, batch_size=1)

def on_cpu(module):
    return all(tensor.is_cpu for tensor in (*module.parameters(), *module.buffers()))

def empty():
    with lk.empty_model():
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))

assert on_cpu(lk.train(exp, f"{folder}/cpu", device="cpu").model())
assert on_cpu(lk.Run(f"{folder}/cpu").model())
run = lk.train(exp, f"{folder}/cuda", device="cuda")
assert on_cpu(run.model(device="cpu"))
run.adapter("base")
lk.plan(model, lk.LoRA(), lk.Layout(), length=8)
lk.load_weights(loaded := empty(), model, device="cpu")
lk.init_weights(fresh := empty(), device="cpu")
mixed = lk.parallelize(empty(), lk.Layout(), precision="bf16-mixed", device="cpu")
lk.load_weights(mixed, model)
assert on_cpu(loaded) and on_cpu(fresh) and on_cpu(mixed)
assert mixed(torch.tensor([[1, 2]])).logits.dtype == torch.bfloat16
assert not torch.cuda.is_initialized()

lk.load_weights(loaded := empty(), model)
assert all(parameter.is_cuda for module in (loaded, run.model()) for parameter in module.parameters())
"""


def test_kernel_stays_off_the_gpu_until_it_is_asked(tiny, tmp_path):
    subprocess.run([sys.executable, "-c", KERNEL, tiny("llama"), tmp_path], check=True)


def test_device_that_contradicts_the_ranks_or_the_layout_is_refused(gpu_ranks_of):
    with pytest.raises(lk.RankError, match="these ranks were started on cuda"):
        gpu_ranks_of(2).run(lambda: lk.parallelize(toy.Toy(), lk.Layout(shard=2), device="cpu"))
    model = lk.parallelize(toy.Toy(), lk.Layout(), device="cpu")
    with pytest.raises(lk.ConfigError, match="set this model up for cpu"):
        lk.load_weights(model, toy.seeded().state_dict(), device="cuda")
    with pytest.raises(lk.ConfigError, match="'cpu', 'cuda'"):
        lk.load_weights(model, toy.seeded().state_dict(), device="gpu")
