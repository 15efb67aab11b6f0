"""The insides of Paddle's optimizers, gradient clips and loss scaler."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper
from paddle.nn.clip import ClipGradBase
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler
from paddle.utils import unique_name

from .tensors import has_values

__all__ = ["ClipGradBase"]

Gradients = list[tuple[Tensor, Tensor]]

# `scale` is among them because it may switch the scaler off, between forward and backward.
_CHANGE_THE_SCALE = ("scale", "_update", "load_state_dict", "set_init_loss_scaling")


def unwrapped(optimizer: Any) -> Optimizer:
    """Return the plain optimizer within fleet's wrappers and ours."""
    while (inner := getattr(optimizer, "__dict__", {}).get("_inner_opt")) is not None:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            "optimizer must be one of paddle.optimizer's, or the result of "
            f"fleet.distributed_optimizer for one; got {type(optimizer).__name__}"
        )
    return optimizer


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """Return a plain optimizer, and then any that it steps in turn, as LookAhead does."""
    inner = [
        unwrapped(value)
        for name, value in vars(optimizer).items()
        if isinstance(value, Optimizer) or name == "inner_optimizer"
    ]
    return [optimizer, *(each for value in inner for each in with_inner(value))]


def parameters_of(optimizer: Any) -> list[Tensor]:
    """Return all that an optimizer or a wrapper of one was given, in groups or not."""
    # With `tensor_fusion`, the second list holds fused tensors.
    listed = getattr(optimizer, "_origin_parameter_list", None) or optimizer._parameter_list or []
    return [
        p for entry in listed for p in (entry["params"] if isinstance(entry, dict) else [entry])
    ]


def clips_of(optimizer: Optimizer) -> list[Any]:
    """Return its gradient clip, and those of its parameter groups."""
    return [optimizer._grad_clip, *(group.get("grad_clip") for group in _groups_of(optimizer))]


def replace_clips(optimizer: Optimizer, replace: Callable[[Any], Any]) -> None:
    """Map each of those clips, as the user gave it, to a new one."""

    def replacement(clip: Any) -> Any:
        while "_clip" in getattr(clip, "__dict__", {}):  # Fleet wraps the user's.
            clip = clip._clip
        return replace(clip)

    optimizer._grad_clip = replacement(optimizer._grad_clip)
    for group in _groups_of(optimizer):
        if "grad_clip" in group:
            group["grad_clip"] = replacement(group["grad_clip"])


def append_update(optimizer: Optimizer, loss: Tensor, startup: Any, gradients: Gradients) -> Any:
    """Add clipping and the update to a static program: the second half of `minimize`."""
    return optimizer._apply_optimize(loss, startup, gradients)


def update_only(wrapper: Any, tensors: list[Tensor]) -> None:
    """Leave the plain optimizer with these in place of the parameters of the same names.

    For `parameters_of`, the wrapper keeps them all.
    """
    wrapper._origin_parameter_list, optimizer = parameters_of(wrapper), unwrapped(wrapper)
    by_name = {tensor.name: tensor for tensor in tensors}

    def kept(parameters: list[Tensor]) -> list[Tensor]:
        return [by_name[p.name] for p in parameters if p.name in by_name]

    groups = [group | {"params": kept(group["params"])} for group in _groups_of(optimizer)]
    optimizer._parameter_list = optimizer._param_groups = groups or kept(optimizer._parameter_list)


def apply_gradients(optimizer: Optimizer, gradients: Gradients) -> None:
    """Take a step with these, in place of those that its parameters hold."""
    if not (groups := _groups_of(optimizer)):
        optimizer._apply_optimize(None, None, gradients)
    for index, group in enumerate(groups):
        names = {parameter.name for parameter in group["params"]}
        own = [(parameter, grad) for parameter, grad in gradients if parameter.name in names]
        optimizer._apply_optimize(None, None, defaultdict(list, group | {"params": own}), index)


def schedule_of(optimizer: Optimizer) -> LRScheduler | None:
    """Return its learning-rate schedule, if it has one."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, LRScheduler) else None


def create_slots(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Make the moments and master weights that the next step would, by each group's settings."""
    optimizer.helper = LayerHelper(type(optimizer).__name__)
    block = paddle.static.default_main_program().global_block()
    wanted = {p.name: p if has_values(p) else _with_memory(p) for p in parameters}
    for group in _groups_of(optimizer):
        own = [wanted.pop(p.name) for p in group["params"] if p.name in wanted]
        optimizer._create_accumulators(block, group | {"params": own})
    if wanted:
        optimizer._create_accumulators(block, list(wanted.values()))


def draft_with_slots(
    optimizer: Optimizer, parameters: list[Tensor], *, with_pending_state: bool
) -> Optimizer:
    """Return a copy whose only slots are new ones for `parameters`. The original is not changed.

    `with_pending_state` fills them with what `set_state_dict` has left for the first step.
    """
    draft = copy.copy(optimizer)
    draft._accumulators, draft._opti_name_list = defaultdict(dict), []
    draft._master_weights = dict(optimizer._master_weights)
    draft._accumulators_holder = dict(optimizer._accumulators_holder if with_pending_state else {})
    setattr(draft, _name_of_served(optimizer), set())
    with unique_name.guard():  # Paddle finds a slot by its name, which must end in "_0".
        create_slots(draft, parameters)
    return draft


def adopt_slots(optimizer: Optimizer, draft: Optimizer) -> None:
    """Take over the slots and master weights that it lacks, and forget any pending state."""
    for name, slots in draft._accumulators.items():
        optimizer._accumulators[name] = slots | optimizer._accumulators[name]
    optimizer._master_weights, optimizer._accumulators_holder = draft._master_weights, {}
    served = _name_of_served(optimizer)
    getattr(optimizer, served).update(getattr(draft, served))
    if getattr(draft, "_need_refuse", False):  # Its fused storage must take the new slots in.
        optimizer._need_refuse = True


def take_up_pending_state(optimizer: Optimizer) -> None:
    """Make the slots that `set_state_dict` has left for the first step to make."""
    if optimizer._accumulators_holder:
        trained = (p for p in parameters_of(optimizer) if not p.stop_gradient)
        if wanted := [p for p in trained if not slots_of(optimizer, p)[0]]:
            adopt_slots(optimizer, draft_with_slots(optimizer, wanted, with_pending_state=True))


def look_ahead_steps(optimizer: Optimizer) -> int:
    """Return the number of steps that a LookAhead has taken."""
    steps = optimizer._global_step_var
    return 0 if steps is None else int(steps.item())


def set_look_ahead_steps(optimizer: Optimizer, steps: int) -> None:
    """Undo `look_ahead_steps`."""
    optimizer._global_step_var = paddle.to_tensor([steps], "int32") if steps else None


def slots_of(optimizer: Optimizer, parameter: Tensor) -> tuple[dict[str, Tensor], Tensor | None]:
    """Return a parameter's slots by name, such as "moment1", and any master weight."""
    master = optimizer._master_weights.get(parameter.name)
    owner = (parameter if master is None else master).name
    slots = {name: slot[owner] for name, slot in optimizer._accumulators.items() if owner in slot}
    return slots, master


def follow_scale(scaler: paddle.amp.GradScaler, follow: Callable[[Tensor | float], None]) -> None:
    """Call `follow` with the loss scale now, and again whenever this one scaler changes it."""
    known: Any = None

    def refresh() -> None:
        nonlocal known
        # The scaler replaces its tensor and never writes to it, so this needs no read of it.
        scale = scaler._scale if scaler.is_enable() else 1.0
        if scale is not known:
            follow(known := scale)

    def then_refresh(method: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            refresh()
            return result

        return wrapped

    refresh()
    for name in _CHANGE_THE_SCALE:
        setattr(scaler, name, then_refresh(getattr(scaler, name)))


def unscale_these(
    scaler: paddle.amp.GradScaler,
    optimizer: Any,
    gradients: Callable[[], Gradients],
    *,
    also_in_step: bool,
) -> None:
    """Have `unscale_` unscale these for that optimizer, and not its parameters' `grad`."""
    for_others = scaler._unscale

    def unscale(given: Any) -> None:
        if given is not optimizer or not scaler.is_enable():
            return for_others(given)
        holders = [SimpleNamespace(_grad_ivar=lambda grad=grad: grad) for _, grad in gradients()]
        stand_in, states = SimpleNamespace(), scaler._optimizer_states
        stand_in._param_groups = [{"params": holders}]
        states[id(stand_in)] = states[id(optimizer)]
        try:
            type(scaler)._unscale(scaler, stand_in)
        finally:
            del states[id(stand_in)]

    scaler.unscale_ = unscale
    if also_in_step:
        scaler._unscale = unscale


def _name_of_served(optimizer: Optimizer) -> str:
    """Name its set of the parameters that have slots, which older Paddles spell otherwise."""
    return next(name for name in vars(optimizer) if name.startswith("_already_create_accumulat"))


def _with_memory(lazy: Tensor) -> Tensor:
    stand_in = paddle.empty(lazy.shape, lazy.dtype)
    stand_in.name = lazy.name
    return stand_in


def _groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [group for group in optimizer._param_groups or [] if isinstance(group, dict)]
