"""An Encoder and an Objective for each kind of training."""
