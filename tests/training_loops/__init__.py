"""Training loops, right and wrong, written as users write them: the table that `verify` is scored on."""
