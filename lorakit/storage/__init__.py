"""What lorakit keeps on disk: the run folder, checkpoints and experiment files."""
