"""How many kernels a training step launches, beside PEFT's."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from packed_families import TASK, family_model

import lorakit as lk
from lorakit.parallel.process import to_device

pytestmark = pytest.mark.gpu


def test_bf16_step_launches_at_most_seven_tenths_of_pefts_kernels(pretend):
    import peft

    def launches(model, loss):
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, fused=True)
        for _ in range(2):
            before = pretend.kernels()
            loss().backward()
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return pretend.kernels() - before

    model = family_model("llama", hidden_size=128, num_hidden_layers=8)[0].bfloat16()
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    peer = peft.get_peft_model(copy.deepcopy(model), settings).cuda()
    lk.inject(model, lk.LoRA(rank=4, alpha=8))
    TASK.spec.fast_paths(model)
    lk.parallelize(model, lk.Layout(), precision="bf16")
    rows = [list(range(start, start + length)) for start, length in [(5, 12), (20, 17), (40, 9)]]
    batch = TASK.collate([{"input_ids": row, "labels": row} for row in rows])
    batch = {name: to_device(tensor, lk.device()) for name, tensor in batch.items()}
    ours = launches(model, lambda: TASK.loss(model, batch)[0])
    assert ours <= 0.7 * launches(peer, lambda: peer(**batch, use_cache=False).loss)


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_gpu_benchmark_measures_every_row_at_a_small_size(pretend):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--no-check", "--minutes", "20"]
    print(printed := subprocess.check_output(command, text=True))
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| small")]
    launches = {
        (weights, name): int(remark.split()[0].replace(",", ""))
        for _, weights, name, *_, remark in rows
        if "lorakit" in name or weights == "bf16"
    }
    assert len(launches) == 5
    assert launches["bf16", "lorakit"] <= 0.7 * launches["bf16", "PEFT"]
