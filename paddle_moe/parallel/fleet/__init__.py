"""What `prepare` needs of fleet, beyond what `_paddle` knows."""
