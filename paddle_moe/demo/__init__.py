"""A small byte-level MoE language model, trained by `python -m paddle_moe demo`. Not public API."""
