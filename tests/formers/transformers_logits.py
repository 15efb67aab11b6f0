"""Writes the logits that Transformers computes from some exports: arguments ROOT NAME...

It runs as a process of its own, which keeps PyTorch out of the one that is tested.
"""

import sys
from pathlib import Path

import numpy as np
import torch

sys.modules["torchcodec"] = None  # PaddleFormers installs a module of that name for Paddle.
sys.modules["kernels"] = None  # In CI it is newer than this Transformers can use.
import transformers  # noqa: E402

if __name__ == "__main__":
    root = Path(sys.argv[1])
    tokens = torch.tensor(np.load(root / "tokens.npy"))
    for folder in (root / name for name in sys.argv[2:]):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), (folder, report)
        with torch.no_grad():
            np.save(folder / "logits.npy", model(tokens).logits.numpy())
