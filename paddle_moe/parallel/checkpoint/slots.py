"""An optimizer's tensors. A key is "optimizer/", a parameter's key, "/", and a name: "moment1".

Paddle makes slots on a first step. Those that are missing are made here on a draft of the
optimizer, so that a save or a failed load leaves no master weights behind to go stale.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping

import paddle
from paddle import Tensor
from paddle.optimizer import Optimizer

from ..._paddle.optimizers import adopt_slots, draft_with_slots, parameters_of, slots_of
from ..._paddle.sharding import part_of
from ..._paddle.tensors import dtype_name
from .errors import CheckpointError
from .pieces import Piece
from .state import MODEL, Held

OPTIMIZER = "optimizer/"
MASTER_WEIGHT = "master_weight"


class Slots:
    """Those of this rank's parameters.

    Args:
        optimizers: A plain one, and those within it.
        saved: For a load, the checkpoint's keys.

    Attributes:
        held: By the parameter's key and the slot's name.
        saved: The names of the checkpoint's slots, by the parameter's key; master weights aside.
        starts: By key, the first values of slots that are in use but were not saved.
    """

    def __init__(
        self,
        optimizers: list[Optimizer],
        of_model: Mapping[str, Held],
        saved: Collection[str] | None = None,
    ) -> None:
        self.held: dict[str, dict[str, Held]] = defaultdict(dict)
        self.saved = _names_by_parameter(saved or (), of_model)
        self.starts: dict[str, Tensor] = {}
        self._of_model, self._is_load = of_model, saved is not None
        self._with_saved_slots = {of_model[key].tensor.name for key in self.saved}
        self._drafts: list[tuple[Optimizer, Optimizer]] = []
        for depth, optimizer in enumerate(optimizers):
            self._add(optimizer, "inner." * depth)

    def by_key(self) -> dict[str, Held]:
        """Return them all."""
        return {
            slot_key(key, name): held
            for key, slots in self.held.items()
            for name, held in slots.items()
        }

    def adopt(self) -> None:
        """Give the optimizers the slots that they lacked."""
        for optimizer, draft in self._drafts:
            adopt_slots(optimizer, draft)

    def _add(self, optimizer: Optimizer, prefix: str) -> None:
        draft = self._draft(optimizer) if paddle.in_dynamic_mode() else optimizer
        given = {id(_whole(parameter)): parameter for parameter in parameters_of(optimizer)}
        for key, owner in self._of_model.items():
            if paddle.in_dynamic_mode() and id(owner.tensor) not in given:
                continue
            updated = given.get(id(owner.tensor), owner.tensor)
            slots, master = slots_of(optimizer, owner.tensor)
            new_slots, new_master = slots_of(draft, owner.tensor)
            for name, slot in (slots or new_slots).items():
                self.held[key][prefix + name] = _held(key, name, slot, owner, updated)
                if name in slots and name in new_slots and draft is not optimizer:
                    self.starts[slot_key(key, prefix + name)] = new_slots[name]
            if (master := new_master if master is None else master) is not None:
                self.held[key][MASTER_WEIGHT] = _held(key, MASTER_WEIGHT, master, owner, updated)

    def _draft(self, optimizer: Optimizer) -> Optimizer:
        def needs_new_slots(parameter: Tensor) -> bool:
            was_saved = parameter.name in self._with_saved_slots
            if slots_of(optimizer, parameter)[0]:
                return self._is_load and not was_saved
            return was_saved or not parameter.stop_gradient

        of_model = {id(held.tensor) for held in self._of_model.values()}
        parameters = parameters_of(optimizer)
        for whole in map(_whole, parameters):
            if id(whole) not in of_model and not whole.stop_gradient:
                raise CheckpointError(f"optimizer trains {whole.name}, which is not part of model")
        wanted = [p for p in parameters if id(_whole(p)) in of_model and needs_new_slots(_whole(p))]
        draft = draft_with_slots(optimizer, wanted, with_pending_state=not self._is_load)
        self._drafts.append((optimizer, draft))
        return draft


def slot_key(model_key: str, name: str) -> str:
    """Return the key of one of a parameter's slots."""
    return f"{OPTIMIZER}{model_key.removeprefix(MODEL)}/{name}"


def _names_by_parameter(keys: Collection[str], of_model: Collection[str]) -> dict[str, set[str]]:
    names = defaultdict(set)
    for key in (key for key in keys if key.startswith(OPTIMIZER)):
        path = owner = MODEL + key.removeprefix(OPTIMIZER)
        while owner and owner not in of_model:  # Either name may hold a slash.
            owner = owner.rpartition("/")[0]
        if owner and (name := path.removeprefix(f"{owner}/")) != MASTER_WEIGHT:
            names[owner].add(name)
    return dict(names)


def _whole(parameter: Tensor) -> Tensor:
    return parameter if (part := part_of(parameter)) is None else part.whole


def _held(key: str, name: str, slot: Tensor, owner: Held, updated: Tensor) -> Held:
    """`updated` is what the optimizer made the slot for: the owner's tensor, or a slice of it."""
    shape, part = tuple(slot.shape), part_of(updated)
    if part is None or shape in ((), (1,)):  # Padding keeps a slice from being so small.
        return _placed(key, name, slot, shape, owner)
    if shape[-1:] != tuple(updated.shape):
        raise CheckpointError(
            f"split_param cuts {key}, and it is not known how it cuts its slot {name}: that has "
            f"shape {list(shape)}, beside this rank's {updated.shape}"
        )
    uncut = shape[:-1] + owner.piece.own_shape()
    return _placed(key, name, slot, uncut, owner)._replace(elements=part.elements)


def _placed(key: str, name: str, slot: Tensor, shape: tuple[int, ...], owner: Held) -> Held:
    own, piece = owner.piece.own_shape(), owner.piece
    if piece.stop is None:
        return Held(slot, Piece(shape), owner.may_differ)
    # A count of steps or a power of beta has one element, and so may a rank's part of a parameter.
    is_count = name.endswith("_pow_acc") or "int" in dtype_name(slot)
    if shape in ((), (1,)) and (shape != own or is_count):
        return Held(slot, Piece(shape), may_differ=True)
    leading = shape[: -len(own)]  # ASGD keeps several gradients.
    if leading + own != shape:
        raise CheckpointError(
            f"{key} is split among ranks, and it is not known how its slot {name} is: that has "
            f"shape {list(shape)}, beside this rank's {list(own)}"
        )
    piece = piece._replace(shape=leading + piece.shape, axis=len(leading) + piece.axis)
    return Held(slot, piece, experts=owner.experts)
