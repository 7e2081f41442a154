"""What runs on a rank: the experiment, the one loop, evaluation."""
