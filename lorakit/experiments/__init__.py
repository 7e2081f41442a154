"""What runs in the kernel: train, Run, verify, sweep, plan."""
