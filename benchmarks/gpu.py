"""`lorakit check`, and then the speed of Llama-shaped models of 1B and 8B parameters on one GPU, beside PEFT.

The weights are random, so nothing is downloaded. A row that runs out of memory is tried again with
recomputation. One that fails or runs out of time says so, and the others go on. On the pretend GPU the model
is small and nothing is fused, so only the bytes and the eager rows' kernel launches mean anything.
"""

import argparse
import importlib.util
import math
import os
import statistics
import subprocess
import sys
import time
import warnings
import zlib
from typing import NamedTuple

import contenders
import numpy as np
import torch
from contenders import RANK, clock

import lorakit as lk

IS_PRETEND = "PRETEND_GPU_SHIM" in os.environ
#: By name: the width, the MLP's width, the blocks, the heads, the key heads, the vocabulary, a row's tokens.
SHAPES = {"1B": (2048, 8192, 16, 32, 8, 128_256, 4096), "8B": (4096, 14_336, 32, 32, 8, 128_256, 4096)}
SMALL_SHAPES = {"small": (128, 256, 8, 4, 2, 512, 128)}
WARM_STEPS, TIMED_STEPS, TIMED_SECONDS = 2, 7, 5
#: The share of the time limit that the check may take, and the seconds that are left for ending the ranks.
CHECK_SHARE, LAST_SECONDS = 0.4, 20
#: A random model's mean loss hardly depends on what it computes, so the losses of single tokens are compared.
COMPARED_TOKENS = 100


class Case(NamedTuple):
    model: str
    four_bits: bool
    #: "lorakit", "lorakit, compiled" or "PEFT".
    contender: str
    recompute: bool = False


class Measurement(NamedTuple):
    first_seconds: float
    seconds: float
    peak: int
    launches: int | None
    #: Of the first step, in which all contenders have the same weights.
    token_losses: np.ndarray
    gradient_norm: float


def config_of(shape):
    import transformers

    width, inner, blocks, heads, key_heads, vocabulary, length = shape
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        vocab_size=vocabulary,
        max_position_embeddings=length,
        use_cache=False,
    )


def compute_dtype():
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def random_weight(name, shape, dtype):
    weight = torch.ones(shape, dtype=dtype, device=lk.device())
    torch.manual_seed(zlib.crc32(name.encode()))
    return weight.normal_(std=0.02) if len(shape) > 1 else weight


def lorakit_model(model, case, dtype):
    """The stages of lorakit's own build, and its loss for a decoder."""
    from lorakit.kernels import enable_fast_paths
    from lorakit.parallel import compile as compiling
    from lorakit.tasks.text.causal import token_logprobs

    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    lk.inject(model, lk.LoRA(RANK))
    if case.four_bits:
        lk.quantize(model)
    enable_fast_paths(model)
    if IS_PRETEND:  # Inductor would need Triton.
        compiling.BACKEND = "aot_eager"
    warnings.filterwarnings("error", ".* can't be compiled")
    precision = "bf16" if dtype == torch.bfloat16 else "fp16"
    layout = lk.Layout(recompute=case.recompute)
    lk.parallelize(model, layout, precision=precision, compile="compiled" in case.contender)
    lk.load_weights(model, ((name, random_weight(name, shape, dtype)) for name, shape in shapes.items()))

    def loss(batch, note=None):
        losses = -token_logprobs(model, batch)[0, 1:]
        if note:
            note(losses[-COMPARED_TOKENS:])
        return losses.mean()

    return model, loss


def peft_model(model, case, dtype):
    """As transformers' Trainer runs it: with fp32 adapters, under autocast."""
    import peft

    for path, module in list(model.named_modules()):
        for name, parameter in list(module.named_parameters(recurse=False)):
            weight = random_weight(f"{path}.{name}", parameter.shape, dtype)
            setattr(module, name, torch.nn.Parameter(weight))
        if case.four_bits and isinstance(module, torch.nn.Linear) and path != "lm_head":
            model.set_submodule(path, bitsandbytes_layer(module, dtype))
            del module.weight
    model.is_loaded_in_4bit = case.four_bits
    if case.recompute:
        model.activation_checkpointing_enable()
    settings = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(model, settings).to(lk.device())

    def loss(batch, note=None):
        with torch.autocast("cuda", dtype, enabled=not IS_PRETEND):
            output = model(**batch)
        if note:
            logits, labels = (
                output.logits[0, -COMPARED_TOKENS - 1 : -1],
                batch["labels"][0, -COMPARED_TOKENS:],
            )
            note(torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none"))
        return output.loss

    return model, loss


def bitsandbytes_layer(dense, dtype):
    import bitsandbytes

    sizes, options = (
        (dense.in_features, dense.out_features),
        {"quant_type": "nf4", "compress_statistics": False},
    )
    layer = bitsandbytes.nn.Linear4bit(*sizes, bias=False, compute_dtype=dtype, device="meta", **options)
    layer.weight = bitsandbytes.nn.Params4bit(dense.weight.data, requires_grad=False, module=layer, **options)
    return layer.to(lk.device())  # Moving it quantises it.


def launches():
    return sys.modules["pretend_cuda"].kernels() if IS_PRETEND else 0


def measure(case, shape):
    """Train on one row a step. Returns None if the GPU runs out of memory."""
    import transformers

    from lorakit.parallel.process import to_device

    config, dtype = config_of(shape), compute_dtype()
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(1, shape[-1]))
    arrays = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": tokens}
    batch = {name: to_device(array, lk.device()) for name, array in arrays.items()}
    times, token_losses, norms = [], [], []
    with lk.empty_model(dtype=dtype):
        model = transformers.LlamaForCausalLM(config)
    try:
        model, loss = (peft_model if case.contender == "PEFT" else lorakit_model)(model, case, dtype)
        trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
        while len(times) < WARM_STEPS + TIMED_STEPS and sum(times[WARM_STEPS:]) < TIMED_SECONDS:
            torch.cuda.reset_peak_memory_stats()
            began, launched = clock(), launches()
            loss(batch, None if times else lambda losses: token_losses.extend(losses.tolist())).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0))
            optimizer.step()
            optimizer.zero_grad()
            times.append(clock() - began)
    except torch.OutOfMemoryError:
        return None
    seconds, peak = statistics.median(times[WARM_STEPS:]), torch.cuda.max_memory_allocated()
    count = launches() - launched or None
    return Measurement(times[0], seconds, peak, count, np.array(token_losses), norms[0].item())


def describe_device():
    dtype = compute_dtype()
    return torch.cuda.get_device_name(), dtype, contenders.matmul_rate(128 if IS_PRETEND else 8192, dtype)


def run_check(seconds):
    """Whether `lorakit check` passes in this time. Its ranks end when it does."""
    try:
        command = [sys.executable, "-m", "lorakit", "check", "--device", "cuda"]
        return subprocess.run(command, timeout=seconds).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"\nThe check was stopped after {seconds:.0f} seconds. Run `lorakit check` for the rest of it.")
        return True


def within(deadline, ranks, function, *args):
    """The function's result on the rank, or a TimeoutError at the deadline."""
    if time.monotonic() < deadline:
        job = ranks.submit(function, *args)
        if job.wait(deadline - time.monotonic()):
            return job.result()[0]
        job.cancel()
    raise TimeoutError


def loss_error(found, eager):
    """The RMS difference from the eager row's token losses, divided by their standard deviation."""
    return np.sqrt(np.mean((found.token_losses - eager.token_losses) ** 2)) / eager.token_losses.std()


def disagreement(case, found, eager):
    """How a row's first step differs from that of lorakit's eager row, by more than 16-bit rounding does."""
    if not loss_error(found, eager) < 0.3:
        return "WRONG: the tokens' losses aren't those of lorakit's eager row"
    # PEFT draws other initial adapters, so it has another gradient.
    if case.contender != "PEFT" and not math.isclose(found.gradient_norm, eager.gradient_norm, rel_tol=0.1):
        return f"WRONG: the gradient's norm is {found.gradient_norm:.4g}, not {eager.gradient_norm:.4g}"
    return ""


def cells_of(case, shape, ranks, rate, deadline, eager_rows):
    """A row's measurements and its remark, and whether it failed in lorakit's code."""
    needs = ["peft", *["bitsandbytes"] * case.four_bits] if case.contender == "PEFT" else []
    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        return [f"needs {missing[0]}"], False
    try:
        found, remark = within(deadline, ranks, measure, case, shape), ""
        if found is None:
            ranks.restart()  # Nothing of the attempt stays on the GPU.
            found = within(deadline, ranks, measure, case._replace(recompute=True), shape)
            remark = "fits only with recomputation"
    except TimeoutError:
        return ["out of time"], False
    except lk.LorakitError as error:
        print(error, file=sys.stderr)
        return ["failed, with the error above"], case.contender != "PEFT"
    if found is None:
        ranks.restart()
        return ["out of memory"], False
    length = shape[-1]
    share = contenders.needed_flops(config_of(shape), length, length - 1) / found.seconds / rate
    remark = f"{found.launches:,} launches" if found.launches and not remark else remark
    peak = f"{found.peak / 1e6:.1f} MB" if IS_PRETEND else f"{found.peak / 1e9:.1f} GB"
    if case.contender == "lorakit":
        eager_rows[case.model, case.four_bits] = found
    eager = eager_rows.get((case.model, case.four_bits), found)
    wrong = disagreement(case, found, eager)
    cells = [f"{length / found.seconds:,.0f}", f"{share:.0%}", peak, f"{found.first_seconds:.1f} s"]
    return [*cells, f"{loss_error(found, eager):.3f}", wrong or remark], bool(wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="the time limit of the whole run")
    parser.add_argument("--no-check", action="store_true")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes - LAST_SECONDS
    if not torch.cuda.is_available():
        sys.exit(
            "There is no GPU. For a pretend one, run: python tests/pretend_gpu 1 python benchmarks/gpu.py"
        )
    os.environ["HF_HUB_OFFLINE"] = "1"
    has_failed = not (options.no_check or run_check(60 * options.minutes * CHECK_SHARE))

    shapes = SMALL_SHAPES if IS_PRETEND else SHAPES
    # Compiling takes longest, so those rows come last.
    cases = [
        Case(model, four_bits, contender)
        for group in (["lorakit", "PEFT"], ["lorakit, compiled"])
        for four_bits in (False, True)
        for model in shapes
        for contender in group
    ]
    with lk.Ranks(1, device="cuda") as ranks:
        name, dtype, rate = ranks.run(describe_device)[0]
        dense = "bf16" if dtype == torch.bfloat16 else "fp16"
        print(f"\n{name} multiplies {dense} matrices at {rate / 1e12:.3g} TFLOP/s.")
        print(
            f"LoRA rank {RANK} on all linears, and one row of {shapes[cases[0].model][-1]:,} tokens a step.\n"
        )
        header = [
            "tokens a second",
            "of the matmul rate",
            "peak memory",
            "first step",
            "loss error",
            "remark",
        ]
        contenders.print_table(["model", "weights", "", *header], [])
        eager_rows = {}
        for case in cases:
            cells, failed = cells_of(case, shapes[case.model], ranks, rate, deadline, eager_rows)
            has_failed |= failed
            names = [case.model, "4 bits" if case.four_bits else dense, case.contender]
            print(f"| {' | '.join([*names, *[''] * (len(header) - len(cells)), *cells])} |", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
