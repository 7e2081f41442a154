"""What runs on a rank: the experiment, its model, the step, the loop and evaluation."""
