"""The Mixture-of-Experts layer: a router in front of experts."""

from __future__ import annotations

from paddle import Tensor, nn

from .experts import Experts
from .router import Router, RouterOptions


class MoE(nn.Layer):
    """Sends each token to its `top_k` best experts and sums their weighted outputs.

    No token is dropped, and results and gradients repeat bit for bit.

    Args:
        d_model: The width of a token.
        d_hidden: The width of an expert.
        num_experts: The number of experts.
        top_k: How many experts each token gets.
        activation: "swiglu", "geglu", "gelu", "relu" or "silu".
        bias: Whether the experts have biases.
        ep_group: Must be None: all experts live in this process.
        router: See `RouterOptions`.
        gemm: "portable" passes over the Hopper kernels.

    Attributes:
        router: The `Router`.
        experts: The `Experts`, which can also be called with your own ids and scores.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        top_k: int,
        activation: str = "swiglu",
        bias: bool = False,
        ep_group: None = None,
        *,
        router: RouterOptions | None = None,
        gemm: str = "auto",
    ) -> None:
        super().__init__()
        if ep_group is not None:
            raise NotImplementedError("ep_group must be None: experts cannot span ranks")
        self.router = Router(d_model, num_experts, top_k, options=router, gemm=gemm)
        self.experts = Experts(d_model, d_hidden, num_experts, activation, bias, gemm=gemm)

    def forward(self, x: Tensor, return_aux: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """Map `x`, of shape `[..., d_model]`, to a result of the same shape.

        With `return_aux`, also return the weighted balance loss, for you to add to your loss.
        Without, in training mode, the backward pass adds that loss's gradient by itself.
        """
        ids, scores, aux_loss = self.router(x, return_aux=return_aux)
        y = self.experts(x, ids, scores)
        return (y, aux_loss) if return_aux else y

    def gemm_path(self, x: Tensor) -> str:
        """Name the kernels that a dygraph call on `x` gets: "wgmma", "portable" or "blas"."""
        return self.experts.gemm_path(x)
