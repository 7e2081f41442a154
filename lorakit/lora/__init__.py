"""LoRA layers, injection, merging and PEFT files."""
