"""Trains a small classifier with an MoE layer, on the CPU or one GPU.

python examples/one_process.py
"""

import paddle
from paddle import nn

from paddle_moe import MoE, RouterOptions, RoutingMonitor

paddle.seed(0)
moe = MoE(32, 64, num_experts=8, top_k=2, router=RouterOptions(balance_loss=0.01))
model = nn.Sequential(nn.Linear(2, 32), moe, nn.Linear(32, 2))
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters())
monitor = RoutingMonitor(model)

for step in range(101):
    points = paddle.randn([256, 2])
    same_sign = (points[:, 0] * points[:, 1] > 0).astype("int64")
    loss = nn.functional.cross_entropy(model(points), same_sign)
    loss.backward()  # Adds the balance loss's gradient too.
    optimizer.step()
    optimizer.clear_grad()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

print("slots of each expert:", monitor.read()["1.router"].expert_load)
