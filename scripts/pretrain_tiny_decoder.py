"""Pretrain data/tiny-decoder from scratch on generated text: python scripts/pretrain_tiny_decoder.py [FOLDER]

It reads diary entries and word problems. So it learns to name a date's parts and to write them in digits, but
never to answer with a bare YYYY-MM-DD, which is the task in data/task.
"""

import sys
import time
from pathlib import Path
from random import Random

import generated_text
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    get_cosine_schedule_with_warmup,
)

STEPS = 2400
VOCABULARY = 512


def texts_for(step: int, random: Random) -> list[str]:
    """A batch holds one kind of text, so that little of it is padding."""
    if step % 10 == 0:
        return ["\n".join(generated_text.word_problem(random).values()) for _ in range(8)]
    return [generated_text.diary_entry(random) for _ in range(24)]


def train_tokenizer(random: Random) -> PreTrainedTokenizerFast:
    """Byte-level BPE, so that any text has tokens. Each digit is a token of its own."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator((text for step in range(500) for text in texts_for(step, random)), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="<pad>", model_max_length=512
    )


def main(folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random = Random(0)
    tokenizer = train_tokenizer(random)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=4,
        max_position_embeddings=512,
        initializer_range=0.05,
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=3e-3, betas=(0.9, 0.98), weight_decay=0.05, fused=True
    )
    schedule = get_cosine_schedule_with_warmup(optimizer, 100, STEPS)
    for step in range(1, STEPS + 1):
        batch = tokenizer(
            [text + "</s>" for text in texts_for(step, random)], padding=True, return_tensors="pt"
        )
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        # Padding comes last, where causal attention never looks, so it needs no mask.
        loss = model(input_ids=batch["input_ids"], labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 99:
            print(f"step {step}: loss {loss.item():.3f}, {time.process_time():.0f} CPU seconds", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "data" / "tiny-decoder")
