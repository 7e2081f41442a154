"""What ranks measure while they train."""
