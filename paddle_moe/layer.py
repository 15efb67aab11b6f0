"""The Mixture-of-Experts layer: a router in front of experts."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

import paddle
from paddle import Tensor, nn

from ._paddle.fleet import Group
from ._paddle.layers import runs_only, sublayer
from ._paddle.modes import call_eagerly_under_old_tracers
from ._paddle.tensors import TENSOR_TYPES, is_given
from .checks import require_tensors
from .dispatch.dispatcher import LOCAL, Batch, Dispatcher
from .dispatch.layer_plan import LayerPlan, PlannedLayer
from .dispatch.token_split import TokenSplit
from .experts.bank import ExpertBank
from .experts.fused import Experts
from .experts.listed import ExpertList
from .experts.quantized import QuantizedExperts
from .experts.shared import SharedExpert, SharedExpertOptions
from .ops.experts import run_layer
from .ops.link import with_gradient_of
from .ops.precision import added
from .pretrained import load_block
from .routing.aux_loss import WithAuxLoss
from .routing.options import RouterOptions
from .routing.peers import Peers, mean_over_context
from .routing.router import Router

Address = Callable[[Tensor], Tensor]
Compute = Callable[[Batch], Tensor]


class MoE(WithAuxLoss, PlannedLayer):
    """Sends each token to its `top_k` best experts and sums their weighted outputs.

    By default no token is dropped. Results and gradients repeat bit for bit.

    Args:
        d_model: The width of a token.
        d_hidden: The width of an expert.
        num_experts: The number of experts, on all ranks together.
        top_k: How many experts each token gets.
        activation: As for `Experts`.
        bias: Whether the experts have biases.
        ep_group: The ranks that the experts are spread over; None keeps them all here.
        router: `RouterOptions`, or a Layer of your own that maps x to `(ids, scores)` or to
            `(ids, scores, aux_loss)`.
        experts: A function that builds the expert with a given id, in place of the fused ones.
        shared: An expert that every token gets.
        gemm: "portable" skips the Hopper kernels.
        precision: As for `Experts`. The router and the shared expert keep their type.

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
        precision: str | None = None,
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
                d_model,
                d_hidden,
                num_experts,
                activation,
                bias,
                ep_group=ep_group,
                gemm=gemm,
                precision=precision,
            )
        elif precision is not None:
            raise ValueError(
                f"precision={precision!r} needs the fused experts, but experts is given"
            )
        else:
            self.experts = ExpertList(experts, num_experts, ep_group=ep_group)
        self.shared = None
        if shared is not None:
            self.shared = SharedExpert(d_model, shared, activation, bias, gemm)
        self._split, self._peers = TokenSplit(), Peers()
        if isinstance(router, Router) and router.top_k != top_k:
            raise ValueError(f"top_k is {top_k}, but the router chooses {router.top_k} experts")
        _require_fit(self.router, self.experts)

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_name: str | os.PathLike[str],
        layer: int,
        dtype: str = "float32",
        ep_group: Group | None = None,
        *,
        keep_quantized: bool = False,
        precision: str | None = None,
    ) -> MoE:
        """Load one layer's MoE block of an open model in the Hugging Face format.

        Args:
            folder_or_hub_name: A folder with `config.json` and safetensors files, or a model's name
                on the hub, from which only the files that hold this block are fetched.
            layer: The index of the transformer layer. Those for multi-token prediction follow the
                last.
            dtype: The type to give the parameters. A router that the model keeps in float32 is
                not made narrower.
            ep_group: The ranks to spread the experts over. Each reads only its own.
            keep_quantized: Whether experts that are stored in FP8 or MXFP4 keep their codes and
                scales, and are then as after `quantize`. Otherwise they are expanded.
            precision: As for `Experts`.

        Raises:
            ValueError: If a setting cannot be followed, or a tensor of the block is missing,
                unknown or at odds with the configuration.
        """
        return load_block(
            cls, folder_or_hub_name, layer, dtype, ep_group, keep_quantized, precision
        )

    def forward(
        self, x: Tensor, return_aux: bool = False, mask: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Map `x`, of shape `[..., d_model]`, to a result of the same shape.

        With `return_aux`, also return the weighted auxiliary loss, for you to add to your loss.
        Without, in training mode, the backward pass adds that loss's gradient by itself.

        `mask`, of shape `[...]`, is zero for padding, which gets zeros and counts nowhere.
        """
        router, experts, split = sublayer(self, "router"), sublayer(self, "experts"), self._split
        if return_aux is False and _are_one_operator(router, experts, split):
            y = run_layer(x, mask, router.arguments(x, False), experts.arguments())
            if self.shared is None:
                return y
            return added(y, self.shared(x, _checked_mask(False, mask)))

        mask = _checked_mask(return_aux, mask)
        _require_fit(router, experts)
        addressed, dispatcher, weights, compute = _steps_of(experts)
        ids, scores, aux_loss = self._route_share(x, return_aux, mask)
        tokens = split.share_of_input(x)
        in_fp8 = isinstance(experts, ExpertBank) and experts.takes_fp8
        started = dispatcher.start(Batch(tokens, addressed(ids), scores, in_fp8=in_fp8), weights)
        shared = None if self.shared is None else self.shared(tokens, split.own_mask(mask))
        arrived = dispatcher.finish(started)
        y = dispatcher.combine(compute(arrived), arrived)
        y = split.restore(added(y, shared) if is_given(shared) else y, x)
        return (y, aux_loss) if return_aux else y

    def gemm_path(self, x: Tensor) -> str:
        """Name the kernels that a dygraph call on `x` gets: "wgmma", "portable" or "blas"."""
        return self.experts.gemm_path(x)

    def follow_plan(self, plan: LayerPlan) -> None:
        """Called by `parallel.prepare`."""
        self._split = plan.token_split
        self._peers = Peers(context=plan.context, averages_context=plan.averages_context)

    def _route_share(self, x: Tensor, return_aux: bool, mask: Tensor | None) -> tuple[Tensor, ...]:
        """Return the ids and scores of this rank's tokens, and the loss of all."""
        router, split = self.router, self._split
        if isinstance(router, Router) and router.can_route_a_share():
            ids, scores, aux_loss = router.route_share(x, return_aux, mask)
            return split.share_of_input(ids), split.share_of_input(scores), aux_loss
        ids, scores, aux_loss = self._route(split.gather(x), return_aux, split.whole_mask(mask))
        return split.share(ids), split.share(scores), aux_loss

    def _route(self, x: Tensor, return_aux: bool, mask: Tensor | None) -> tuple[Tensor, ...]:
        router = self.router
        if isinstance(router, Router):
            if not is_given(mask):  # A subclass need not know of masks.
                return router(x, return_aux=return_aux)
            return router(x, return_aux=return_aux, mask=mask)

        if is_given(mask):  # Zero times a NaN in the padding would reach the router's gradient.
            decision = router(paddle.where(mask.unsqueeze(-1), x, paddle.zeros_like(x)), mask=mask)
        else:
            decision = router(x)
        if not isinstance(decision, tuple | list) or len(decision) not in (2, 3):
            raise TypeError("router must return (ids, scores) or (ids, scores, aux_loss)")
        ids, scores, aux_loss = (*decision, paddle.zeros([]))[:3]
        require_tensors(ids=ids, scores=scores, aux_loss=aux_loss)
        if len(decision) == 3 and self._peers.has_context:
            aux_loss = mean_over_context(aux_loss, self._peers)
        if is_given(mask):
            ids = paddle.where(mask.unsqueeze(-1), ids, paddle.full_like(ids, -1))
        if self.training and not return_aux and not aux_loss.stop_gradient:
            scores = with_gradient_of(aux_loss, self._loss_scale_for(x), scores)
        return ids, scores, aux_loss


call_eagerly_under_old_tracers(MoE.forward)


def _checked_mask(return_aux: bool, mask: Tensor | None) -> Tensor | None:
    if isinstance(return_aux, TENSOR_TYPES):
        raise TypeError("return_aux must be True or False, got a tensor; pass a mask as mask=")
    if not is_given(mask):
        return None
    require_tensors(mask=mask)
    return mask.astype("bool")


def _require_fit(router: nn.Layer, experts: nn.Layer) -> None:
    known = isinstance(router, Router) and isinstance(experts, ExpertBank)
    if known and router.num_experts > experts.num_experts:
        raise ValueError(
            f"the router chooses among {router.num_experts} experts, but there are only "
            f"{experts.num_experts}"
        )


def _are_one_operator(router: nn.Layer, experts: nn.Layer, split: TokenSplit) -> bool:
    """Say whether nothing stands between the router's kernels and the experts'."""
    are_plain = type(router) is Router and (
        type(experts) is Experts or type(experts) is QuantizedExperts
    )
    # The bytecode tracer can compare sizes that vary only within an `if`.
    if not are_plain or router.num_experts > experts.num_experts:
        return False
    if split.is_split or experts.placement.is_spread or not router.is_one_operator():
        return False
    if runs_only(router, Router.forward) and runs_only(experts, ExpertBank.forward):
        return True
    router.tape.note_hooked_call()
    return False


def _steps_of(experts: nn.Layer) -> tuple[Address, Dispatcher, tuple[Tensor | None, ...], Compute]:
    """Return how they are addressed, their dispatcher, their weights, and how they compute."""
    if runs_only(experts, ExpertBank.forward):
        return experts.addressed, experts.dispatcher(), experts.weights(), experts.compute
    # A hook or an override must see the whole call, in which they take these same steps.
    return _unchanged, LOCAL, (), functools.partial(_call_whole, experts)


def _unchanged(ids: Tensor) -> Tensor:
    return ids


def _call_whole(experts: nn.Layer, batch: Batch) -> Tensor:
    return experts(batch.x, batch.ids, batch.scores)
