"""What trains on each rank: the experiment, the build, the engine and the loop."""
