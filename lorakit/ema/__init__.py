"""Moving averages of the weights, kept on each rank's shards."""
