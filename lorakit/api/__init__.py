"""The calls that users make: train, Trainer, Run, sweep, verify and the command line."""
