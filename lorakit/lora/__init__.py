"""LoRA: its settings, the adapted layers, and adding adapters to a model or merging them into it."""
