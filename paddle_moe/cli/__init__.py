"""The commands of `python -m paddle_moe`. Each module has `add_arguments` and `run`."""
