"""Fleet starts overlapped reductions from a hook. An expert's `main_grad` must be whole by then."""

import functools

import paddle.distributed as dist
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer
from support import assert_close, to_float64, to_tensor
from support.ranks import on_ranks
from support.routers import WIDTH, new_layer, normal

from paddle_moe import SharedExpertOptions
from paddle_moe._paddle.tensors import after_each_gradient
from paddle_moe.ops import main_grad


def backward(moe, rank):
    """With two calls, so that a hook after the first would come too early."""
    x = to_tensor(normal(rank, [9, WIDTH]), "float32")
    moe(moe(x)).square().sum().backward()


def check_hooks():
    world = dist.init_parallel_env()
    for ep_group in (None, world):
        plain, moe = (new_layer("float32", SharedExpertOptions(4), ep_group) for _ in range(2))
        MixPrecisionLayer(moe, "bfloat16")
        seen = {name: [] for name, _ in moe.named_parameters()}

        def look(into, parameter):
            into.append(parameter.main_grad.clone())  # On the stream, as a reduction would.

        for name, parameter in moe.named_parameters():
            after_each_gradient(parameter, functools.partial(look, seen[name], parameter))
        for count in (1, 2):
            backward(plain, world.rank)
            backward(moe, world.rank)
            for name, parameter in plain.named_parameters():
                assert len(seen[name]) == count, name
                assert_close(seen[name][-1], to_float64(parameter.grad), 1e-5, name)
        # The hook has not put them on the slower way.
        assert main_grad._open(id(moe.experts.up_weight)) != 0


def test_a_hook_comes_once_after_the_last_addition(device):
    on_ranks(2, check_hooks, device=device)
