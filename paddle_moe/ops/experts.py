"""The fused experts' operators. They are not public: use `Experts` and `MoE`."""

from __future__ import annotations

import functools
import weakref
from typing import NamedTuple

import paddle
from paddle import Tensor

from .._paddle.modes import same_in_every_mode
from .._paddle.tensors import sizes_of
from ..checks import require_tensors
from .fp8 import Fp8Copies, has_fp8_gradients
from .library import native
from .main_grad import main_grad_keys
from .operator import Operator
from .precision import autocast, compute_dtype, widened
from .router import RouterArguments, forward_inputs, kept_inputs, route
from .weights import DOWN, ROUTER, UP, Weights, is_quantized

_LAYER = Operator("layer")
_PLAIN, _BIASED, _LORA = map(Operator, ("experts", "biased_experts", "lora_experts"))


class ExpertArguments(NamedTuple):
    """All that fused experts bring to a call."""

    up: Weights
    down: Weights
    activation: str
    training: bool
    gemm: str
    fp8: Fp8Copies | None = None


class InTransit:
    """Tokens that a pipelined dispatch has sent off, by the names of the operator's inputs."""

    def __init__(self, operands: dict[str, Tensor]) -> None:
        self.operands = operands
        weakref.finalize(self, native.abandon_pipeline, operands["Transfers"].item())


@same_in_every_mode
def run_experts(
    x: Tensor,
    ids: Tensor,
    scores: Tensor,
    experts: ExpertArguments,
    arrival: Tensor | InTransit | None = None,
) -> Tensor:
    """Return the sum of score * expert(x).

    `arrival` is what a dispatch knows of the tokens. A tensor, on the host, counts the ids that
    name an expert, which spares memory for the others. With `InTransit`, the experts take their
    tokens as they arrive, and send the results home: x, the scores and the sum are those at home.
    """
    require_tensors(x=x, ids=ids, scores=scores)
    operands = _typed({"X": x, **experts.up.named(UP), **experts.down.named(DOWN)})
    operands["Scores"] = widened(scores, operands["X"])
    if isinstance(arrival, InTransit):
        constants = arrival.operands.copy()
        if experts.down.bias is None:  # The backward pass needs the ids only to look that up.
            del constants["RowIds"]
        return _run_in_dygraph(operands, constants, experts, {}, [])
    if paddle.in_dynamic_mode():
        constants = {"Ids": ids.detach()} | ({} if arrival is None else {"Counts": arrival})
        return _run_in_dygraph(operands, constants, experts, {}, [])

    if experts.fp8 is not None:
        raise NotImplementedError(
            "precision='fp8' works only in dygraph, and not in to_static or a static program. To "
            "export the model, load its state dict into one that is built without precision"
        )
    operator = _PLAIN if experts.up.bias is None else _BIASED
    if experts.up.lora_a is not None:
        operator, operands = _LORA, _zero_biases(operands) | operands
    return operator(
        **operands,
        Ids=ids,
        Counts=arrival,
        activation=experts.activation,
        keep_pre_activation=experts.training and paddle.is_grad_enabled(),
        portable=experts.gemm == "portable",
        wanted_grads=operator.wanted_grads(operands, ("X", "Scores")),
    )["Y"]


@same_in_every_mode
def run_layer(
    x: Tensor, mask: Tensor | None, router: RouterArguments, experts: ExpertArguments
) -> Tensor:
    """Return what `route` and then `run_experts` give. In dygraph that is one operator."""
    if not paddle.in_dynamic_mode() or router.settings.in_float32:
        ids, scores, _ = route(x, router, mask, detach_loss=True)
        return run_experts(x, ids, scores, experts)

    if type(x) is not Tensor:  # Spares the usual call a third of a microsecond.
        require_tensors(x=x)
    operands = {
        "X": x,
        **router.weights.named(ROUTER),
        **experts.up.named(UP),
        **experts.down.named(DOWN),
    }
    kept, passing = kept_inputs(x, router), forward_inputs(router, mask)
    return _run_in_dygraph(_typed(operands), kept, experts, passing, router.settings.encoded())


def gemm_path(x: Tensor, d_hidden: int, lora_rank: int, gemm: str) -> str:
    """Name the kernels that multiply `x` by the experts' weights."""
    if not x.place.is_gpu_place():
        return "blas"
    is_16_bit = compute_dtype(x) in ("float16", "bfloat16")
    wgmma = native.uses_wgmma(x.place.gpu_device_id(), is_16_bit, x.shape[-1], d_hidden, lora_rank)
    return "wgmma" if wgmma and gemm != "portable" else "portable"


def _typed(operands: dict[str, Tensor]) -> dict[str, Tensor]:
    """Quantised weights compute in x's type, which their adapters could not know."""
    operands = autocast(operands)
    if UP.lora_a in operands and is_quantized(operands[UP.data]):
        adapters = UP.lora_a, UP.lora_b, DOWN.lora_a, DOWN.lora_b
        operands |= {name: operands[name].astype(operands["X"].dtype) for name in adapters}
    return operands


def _zero_biases(operands: dict[str, Tensor]) -> dict[str, Tensor]:
    """LoRA's operator always takes biases, since each further operator slows every call."""
    return {
        bias: paddle.zeros(sizes_of(operands[lora_b], (0, 2)), operands[lora_b].dtype)
        for bias, lora_b in ((UP.bias, UP.lora_b), (DOWN.bias, DOWN.lora_b))
        if bias not in operands
    }


def _run_in_dygraph(
    operands: dict[str, Tensor],
    constants: dict[str, Tensor],
    experts: ExpertArguments,
    passing: dict[str, Tensor],
    router_settings: list[float],
) -> Tensor:
    wanted: tuple[str, ...] = ()
    if records := paddle.is_grad_enabled():
        wanted = tuple([name for name, tensor in operands.items() if not tensor.stop_gradient])
    if experts.fp8 is not None:
        matrices = experts.up.data, experts.down.data
        operands |= experts.fp8.of(operands, matrices, experts.activation, experts.training)
    operands |= constants
    stored = _stored(
        tuple(operands),
        tuple(passing),
        wanted,
        main_grad_keys(operands, wanted),
        experts.activation,
        experts.training,
        experts.gemm,
        experts.fp8 is not None and has_fp8_gradients(experts.down.data),
    )
    arguments = {"Operands": [*operands.values()], "stored": stored, "settings": router_settings}
    if passing:
        arguments["Passing"] = [*passing.values()]
    return _LAYER.run_now(arguments, records)[0]


@functools.cache
def _stored(
    operands: tuple[str, ...],
    passing: tuple[str, ...],
    wanted: tuple[str, ...],
    main_grads: tuple[tuple[str, int], ...],
    activation: str,
    training: bool,
    gemm: str,
    fp8_gradients: bool,
) -> int:
    return native.store_attributes(
        operands=operands,
        passing=passing,
        wanted_grads=wanted,
        main_grads=[dict(main_grads).get(name, 0) for name in operands],
        activation=activation,
        keep_pre_activation=bool(training and wanted),
        portable=gemm == "portable",
        fp8_gradients=fp8_gradients,
    )
