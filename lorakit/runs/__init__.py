"""The run folder, and the calls that make and open one: train, Run, sweep."""
