"""Trains the same classifier under fleet, with its experts spread over all ranks.

python -m paddle.distributed.launch --nproc_per_node 2 examples/with_fleet.py
"""

import paddle
from paddle import nn
from paddle.distributed import fleet

from paddle_moe import MoE, RouterOptions, parallel

fleet.init(is_collective=True)

paddle.seed(0)
options = RouterOptions(balance_loss=0.01)
moe = MoE(32, 64, num_experts=8, top_k=2, ep_group=parallel.expert_group(), router=options)
model = nn.Sequential(nn.Linear(2, 32), moe, nn.Linear(32, 2))
clip = nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.AdamW(0.01, parameters=model.parameters(), grad_clip=clip)

model = fleet.distributed_model(model)
optimizer = parallel.prepare(model, fleet.distributed_optimizer(optimizer))

paddle.seed(1 + fleet.worker_index())  # Each rank has its own data.
for step in range(101):
    points = paddle.randn([128, 2])
    same_sign = (points[:, 0] * points[:, 1] > 0).astype("int64")
    loss = nn.functional.cross_entropy(model(points), same_sign)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

parallel.save_checkpoint("checkpoint", model, optimizer, extra={"step": step})
