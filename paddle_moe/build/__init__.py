"""Building the operator library. Imports nothing from Paddle, so that `setup.py` can use it."""
