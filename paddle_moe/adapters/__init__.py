"""What `fmoe` and `incubate` share. Not public."""
