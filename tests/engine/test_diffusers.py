import diffusers
import pytest
import torch
import toy
from tiers import only_in_full

import lorakit as lk

SIZES = {
    "num_attention_heads": 2,
    "attention_head_dim": 8,
    "num_layers": 2,
    "sample_size": 4,
    "in_channels": 1,
}


def dit():
    """It calls a part of its first block from outside that block."""
    return diffusers.DiTTransformer2DModel(**SIZES, num_embeds_ada_norm=2)


def sd3():
    text = {"joint_attention_dim": 4, "caption_projection_dim": 16, "pooled_projection_dim": 4}
    return diffusers.SD3Transformer2DModel(**SIZES, **text, out_channels=1, pos_embed_max_size=4)


def denoise(model, images):
    labels = torch.zeros(len(images), dtype=torch.long)
    if isinstance(model, diffusers.DiTTransformer2DModel):
        return model.eval()(images, labels + 300, labels).sample  # In training it drops labels at random.
    text = torch.ones(len(images), 1, 4)
    return model(images, text, text[:, 0], labels + 300).sample


def loss(model, images):
    return (denoise(model, images) - images).square().mean()


@pytest.mark.parametrize("build", [dit, *only_in_full(sd3)])
def test_transformer_trains_under_fsdp2_and_diffusers_loads_the_adapter(build, train, tmp_path):
    images = torch.randn(16, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    lora = lk.LoRA(rank=2, alpha=6)
    experiment = lk.Experiment(build, images, loss=loss, lora=lora, steps=3, optimizer="sgd", lr=0.1, ema=0.5)
    run = train(experiment.replace(layout=lk.Layout(shard=2)))
    toy.assert_matches(run.adapter("ema"), train(experiment, "alone").adapter("ema"))
    if build is sd3:  # diffusers' DiT has no adapter loader.
        theirs, adapter = toy.seeded(build), run.export(tmp_path / "adapter", "ema")
        before = denoise(theirs, images)
        theirs.load_lora_adapter(adapter, weight_name="pytorch_lora_weights.safetensors")
        toy.assert_matches(denoise(theirs, images), denoise(run.model("ema"), images), 1e-5)
        assert not torch.allclose(denoise(theirs, images), before, atol=1e-3)
