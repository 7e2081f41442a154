"""What ranks measure, and the run folder that holds it."""
