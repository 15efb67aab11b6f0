"""Exports an MoE layer into the current folder, and runs it with Paddle Inference.

python examples/static_inference.py
"""

import numpy as np
import paddle
from paddle import inference

from paddle_moe import MoE  # A process that only loads the model needs this import too.

moe = MoE(32, 64, num_experts=8, top_k=2)
moe.eval()
paddle.jit.save(moe, "exported/moe", input_spec=[paddle.static.InputSpec([None, 32], name="x")])

program = "exported/moe.pdmodel" if paddle.__version__.startswith("2.") else "exported/moe.json"
config = inference.Config(program, "exported/moe.pdiparams")
if paddle.get_device() != "cpu":
    config.enable_use_gpu(64, 0)
predictor = inference.create_predictor(config)

x = np.random.default_rng(0).standard_normal((5, 32), "float32")
predictor.get_input_handle("x").copy_from_cpu(x)
predictor.run()
y = predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()
print("largest difference from dygraph:", np.abs(y - moe(paddle.to_tensor(x)).numpy()).max())
