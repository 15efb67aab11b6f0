"""The Mixture-of-Experts layer: a router in front of experts."""

from __future__ import annotations

import os
from collections.abc import Callable

import paddle
from paddle import Tensor, nn
from paddle.distributed.communication.group import Group

from .aux_loss import WithAuxLoss, with_gradient_of
from .checks import require_tensors
from .expert_list import ExpertList
from .experts import Experts
from .ops import fused
from .router import Router
from .router_options import RouterOptions
from .shared_expert import SharedExpert, SharedExpertOptions
from .tensor_split import TensorSplit


class MoE(WithAuxLoss):
    """Sends each token to its `top_k` best experts and sums their weighted outputs.

    By default no token is dropped. Results and gradients repeat bit for bit.

    Args:
        d_model: The width of a token.
        d_hidden: The width of an expert.
        num_experts: The number of experts, on all ranks together.
        top_k: How many experts each token gets.
        activation: "swiglu", "geglu", "gelu", "relu", "silu" or "clamped_swiglu".
        bias: Whether the experts have biases.
        ep_group: The ranks that the experts are spread over; None keeps them all here.
        router: `RouterOptions`, or a Layer of your own that maps x to `(ids, scores)` or to
            `(ids, scores, aux_loss)`.
        experts: A function that builds the expert with a given id, in place of the fused ones.
        shared: An expert that every token gets.
        gemm: "portable" passes over the Hopper kernels.

    Attributes:
        router: The `Router`, or your own.
        experts: `Experts` or an `ExpertList`. Either can be called with your own ids and scores.
        shared: The shared expert, or None.
    """

    def __init__(
        self,
        d_model: int,
        d_hidden: int,
        num_experts: int,
        top_k: int,
        activation: str = "swiglu",
        bias: bool = False,
        ep_group: Group | None = None,
        *,
        router: RouterOptions | nn.Layer | None = None,
        experts: Callable[[int], nn.Layer] | None = None,
        shared: SharedExpertOptions | None = None,
        gemm: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(shared, SharedExpertOptions | None):
            raise TypeError(f"shared must be a SharedExpertOptions or None, got {shared!r}")
        if isinstance(router, nn.Layer):
            self.router = router
            self._expect_aux_loss()
        else:
            self.router = Router(
                d_model, num_experts, top_k, options=router, ep_group=ep_group, gemm=gemm
            )
        if experts is None:
            self.experts = Experts(
                d_model, d_hidden, num_experts, activation, bias, ep_group=ep_group, gemm=gemm
            )
        else:
            self.experts = ExpertList(experts, num_experts, ep_group=ep_group)
        self.shared = None
        if shared is not None:
            self.shared = SharedExpert(d_model, shared, activation, bias, gemm)
        self._split: TensorSplit | None = None  # Set by `parallel.prepare`.

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_name: str | os.PathLike[str],
        layer: int,
        dtype: str = "float32",
        ep_group: Group | None = None,
    ) -> MoE:
        """Load one layer's MoE block of an open model in the Hugging Face format.

        Args:
            folder_or_hub_name: A folder with `config.json` and safetensors files, or a model's name
                on the hub, from which only the files that hold this block are fetched.
            layer: The index of the transformer layer.
            dtype: The type to give the parameters.
            ep_group: The ranks to spread the experts over. Each reads only its own.
        """
        from .pretrained import load_block  # It builds on this module.

        return load_block(cls, folder_or_hub_name, layer, dtype, ep_group)

    def forward(
        self, x: Tensor, return_aux: bool = False, mask: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Map `x`, of shape `[..., d_model]`, to a result of the same shape.

        With `return_aux`, also return the weighted auxiliary loss, for you to add to your loss.
        Without, in training mode, the backward pass adds that loss's gradient by itself.

        `mask`, of shape `[...]`, is zero for padding, which gets zeros and counts nowhere.
        """
        if mask is not None:
            require_tensors(mask=mask)
            mask = mask.astype("bool")
        split, router, experts = self._split, self.router, self.experts
        if split is None and not return_aux and _can_fuse(router, experts):
            y = fused.run_layer(x, mask, router._arguments(x, False), experts._arguments())
            return self._add_shared(y, x, mask)
        if split is None:
            ids, scores, aux_loss = self._route(x, return_aux, mask)
            y = self._mix(x, ids, scores, mask)
        else:
            whole_mask, own_mask = None, None
            if mask is not None:
                whole_mask = split.whole(mask.unsqueeze(-1)).squeeze(-1)
                own_mask = split.share_of_input(mask.unsqueeze(-1)).squeeze(-1)
            ids, scores, aux_loss = self._route(split.whole(x), return_aux, whole_mask)
            y = self._mix(split.share_of_input(x), split.share(ids), split.share(scores), own_mask)
            y = split.output(y, x)
        return (y, aux_loss) if return_aux else y

    def gemm_path(self, x: Tensor) -> str:
        """Name the kernels that a dygraph call on `x` gets: "wgmma", "portable" or "blas"."""
        return self.experts.gemm_path(x)

    def _route(self, x: Tensor, return_aux: bool, mask: Tensor | None) -> tuple[Tensor, ...]:
        router = self.router
        if isinstance(router, Router):
            if mask is None:  # A subclass need not know of masks.
                return router(x, return_aux=return_aux)
            return router(x, return_aux=return_aux, mask=mask)

        decision = router(x) if mask is None else router(x, mask=mask)
        if not isinstance(decision, tuple | list) or len(decision) not in (2, 3):
            raise TypeError("router must return (ids, scores) or (ids, scores, aux_loss)")
        ids, scores, aux_loss = (*decision, paddle.zeros([]))[:3]
        require_tensors(ids=ids, scores=scores, aux_loss=aux_loss)
        if mask is not None:
            ids = paddle.where(mask.unsqueeze(-1), ids, paddle.full_like(ids, -1))
        if self.training and not return_aux and not aux_loss.stop_gradient:
            scores = with_gradient_of(aux_loss, self._loss_scale_for(x), scores)
        return ids, scores, aux_loss

    def _mix(self, x: Tensor, ids: Tensor, scores: Tensor, mask: Tensor | None) -> Tensor:
        return self._add_shared(self.experts(x, ids, scores), x, mask)

    def _add_shared(self, y: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
        shared = self.shared
        return y if shared is None else y + shared(x, mask)


def _can_fuse(router: nn.Layer, experts: nn.Layer) -> bool:
    """Say whether nothing stands between the router's operator and the experts'."""
    return (
        _is_just(router, Router)
        and _is_just(experts, Experts)
        and router.options.capacity_factor is None
        and len(experts.local_experts) == experts.num_experts
    )


def _is_just(layer: nn.Layer, kind: type) -> bool:
    """Say whether a call of `layer` would run `kind.forward` and nothing else."""
    has_hooks = len(layer._forward_pre_hooks) + len(layer._forward_post_hooks) > 0
    return type(layer) is kind and not has_hooks and "forward" not in layer.__dict__
