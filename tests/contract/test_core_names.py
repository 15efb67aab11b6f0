"""What we rely on in Paddle's modes, tensors, layers, initializers and custom operators."""

from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.base import core, framework, unique_name
from paddle.device.cuda.graphs import CUDAGraph
from paddle.distributed.fleet.meta_parallel import TensorParallel
from support import static_program
from support.contracts import contract, named_after
from support.routers import may_fall_back, recomputed

from paddle_moe._paddle import (
    fused_buffers,
    generators,
    layers,
    modes,
    nests,
    operators,
    recompute,
    state_dicts,
    tensors,
)
from paddle_moe._paddle.fleet import is_handed_to_fleet


def plus_one_if_traced(x):
    return x + int(modes.in_to_static())


@contract("guard", "in_to_static_mode")
def test_telling_the_modes_apart():
    assert paddle.jit.to_static(plus_one_if_traced, full_graph=True)(paddle.ones([1])).item() == 2
    with static_program("cpu"):
        assert not modes.in_to_static()
        with modes.eagerly():
            assert paddle.ones([1]).item() == 1


def plus_one_if_simulated(x):
    for _ in range(20):  # A small graph would be left in dygraph.
        x = x * x
    return x + int(modes.is_traced())


@contract("in_sot")
def test_the_bytecode_tracer_is_told_from_dygraph():
    assert plus_one_if_simulated(paddle.ones([1])).item() == 1
    assert paddle.jit.to_static(plus_one_if_simulated, full_graph=False)(paddle.ones([1])) == 2


def plus_one_if_made(x):
    made = Made()
    modes.end_traced_graph()
    return plus_its_number(x, made)


class Made:
    def __init__(self):
        self.number = 1


@modes.same_in_every_mode
def plus_its_number(x, made):
    return x + made.number


@contract("breakgraph")
def test_an_object_is_whole_once_the_graph_has_ended():
    with may_fall_back():
        assert paddle.jit.to_static(plus_one_if_made, full_graph=False)(paddle.ones([1])) == 2


@contract("flatten", "map_structure", "pack_sequence_as")
def test_a_nest_is_taken_apart_and_put_together():
    nest = {"b": [1, (2,)], "a": 3}
    leaves = nests.flatten(nest)
    assert sorted(leaves) == [1, 2, 3]
    negated = nests.pack_sequence_as(nest, [-leaf for leaf in leaves])
    assert negated == nests.map_structure(lambda leaf: -leaf, nest) == {"b": [-1, (-2,)], "a": -3}


@contract("is_cuda_graph_capturing")
def test_a_capture_is_seen(device):
    assert not modes.is_captured()
    if device == "gpu":
        graph = CUDAGraph()
        graph.capture_begin()
        seen = modes.is_captured()
        graph.capture_end()
        graph.reset()
        assert seen


@contract("in_dynamic_or_pir_mode", "Value", "OpResult", "Variable")
def test_a_programs_tensors():
    with static_program("cpu"):
        x = paddle.static.data("x", [2])
        assert isinstance(x, tensors.TENSOR_TYPES)
        assert modes.in_legacy_program() == isinstance(x, framework.Variable)


@contract("_register_backward_hook")
def test_a_hook_runs_in_the_backward_pass_once_the_gradient_is_added():
    weight, seen = paddle.create_parameter([1], "float32"), []
    tensors.after_each_gradient(
        weight, lambda: seen.append((modes.in_backward(), weight.grad.item()))
    )
    for _ in range(2):
        (3 * weight).sum().backward()
    assert seen == [(True, 3), (True, 6)]
    assert not modes.in_backward()


@named_after("paddle.base.dygraph.base.grad")
def test_paddle_grad_is_told_from_backward():
    x, seen = paddle.to_tensor([2.0], stop_gradient=False), []
    for differentiate in (lambda y: paddle.grad(y, x), lambda y: y.backward()):
        square = x * x
        square.register_hook(lambda _: seen.append((modes.in_backward(), modes.in_paddle_grad())))
        differentiate(3 * square)
    assert seen == [(True, True), (True, False)]


@named_after("paddle.distributed.parallel", "paddle.distributed.fleet.meta_parallel")
def test_a_wrappers_call_is_seen():
    class Asking(nn.Layer):
        def forward(self):
            return is_handed_to_fleet()

    assert not Asking()()
    assert paddle.DataParallel(Asking())()
    assert TensorParallel.forward(mock.Mock(_layers=Asking()))


@named_after("RecomputeFunction.forward")
@pytest.mark.parametrize("how", ["reentrant", "hooks"])
def test_the_pass_that_records_nothing_is_seen(how):
    def square(x):
        seen.append(modes.in_reentrant_recompute())
        return x * x

    seen, x = [], paddle.to_tensor([2.0], stop_gradient=False)
    recomputed(how, square, x).backward()
    with paddle.no_grad():
        square(x)
    assert seen == [how == "reentrant", False, False]


@contract("_recompute_without_reentrant")
@pytest.mark.parametrize("how", ["reentrant", "hooks"])
def test_both_passes_of_a_recompute_share_their_notes(how):
    def square(x):
        ((notes, is_repeat),) = recompute.recomputations()
        seen.append((notes.setdefault("first", len(seen)), is_repeat))
        return x * x

    seen, x = [], paddle.to_tensor([2.0], stop_gradient=False)
    recomputed(how, square, recomputed(how, square, x)).backward()
    assert seen == [(0, False), (1, False), (1, True), (0, True)]
    assert recompute.recomputations() == []


@contract("_register_grad_hook", "_remove_grad_hook")
def test_hooks_are_numbered_in_turn():
    weight = paddle.create_parameter([1], "float32")
    assert [tensors.count_gradient_hooks(weight) for _ in range(2)] == [0, 0]
    weight.register_hook(lambda grad: 2 * grad)
    assert [tensors.count_gradient_hooks(weight) for _ in range(2)] == [1, 1]
    weight.sum().backward()
    assert weight.grad.item() == 2


@contract("_bump_inplace_version")
def test_a_backward_pass_refuses_a_weight_that_is_marked_as_changed():
    weight = paddle.create_parameter([1], "float32")
    square = weight * weight
    tensors.mark_as_changed(weight)
    with pytest.raises(RuntimeError, match="inplace"):
        square.backward()


@contract("_state_dict_impl")
def test_a_layer_sees_the_state_dict_that_its_parent_loads():
    class Noting(state_dicts.WithSavedPlacement, nn.Linear):
        def _saved_placement(self):
            return paddle.ones([1])

        def _before_load(self, incoming):
            seen.append(sorted(incoming))
            return lambda: seen.append(self.weight.item())

    seen, model = [], nn.Sequential(Noting(1, 1, bias_attr=False))
    assert model.set_state_dict(model.state_dict() | {"0.weight": paddle.ones([1, 1])}) == ([], [])
    assert seen == [["placement", "weight"], 1, 1]


@contract("_parameters")
def test_parts_are_found_as_getattr_finds_them():
    linear = nn.Linear(1, 1, bias_attr=False)
    assert layers.parameter(linear, "weight") is linear.weight
    assert layers.parameter(linear, "bias") is None
    linear.weight = paddle.create_parameter([1, 1], "float32")
    assert layers.parameter(linear, "weight") is linear.weight
    assert layers.sublayer(nn.Sequential(linear), "0") is linear


@contract("_get_amp_attrs", "_dygraph_tracer", "_amp_dtype", "_amp_level", "O0")
def test_the_state_of_auto_cast():
    state = core._get_amp_attrs() if modes.IS_PADDLE_3 else framework._dygraph_tracer()
    before = state._amp_dtype, state._amp_level
    with paddle.amp.auto_cast(False):
        assert modes.autocast_dtype() is None
    try:  # By hand, since `auto_cast` stays off on a CPU.
        state._amp_dtype, state._amp_level = "bfloat16", core.AmpLevel.O1
        assert modes.autocast_dtype() == "bfloat16"
    finally:
        state._amp_dtype, state._amp_level = before


@modes.same_in_every_mode
def untraceable(x):
    return x * len(frozenset(np.arange(3).tolist()))


def model(x):
    return untraceable(x + 1) + 1


@contract("unified", "paddle_api_list", "add_break_graph_apis", "eval_frame_skip_file_prefix")
def test_to_static_calls_a_marked_function_as_it_is():
    for full_graph in (True, False):
        assert paddle.jit.to_static(model, full_graph=full_graph)(paddle.ones([1])).item() == 7


@contract("convert_dtype")
def test_the_names_of_types():
    names = ["float16", "bfloat16", "float32", "int64", "bool"]
    assert [tensors.dtype_name(paddle.ones([1]).astype(name)) for name in names] == names


@contract("_squared_l2_norm")
def test_the_squared_norm():
    assert tensors.squared_norm(paddle.to_tensor([3.0, 4.0])).item() == 25


@contract("_is_initialized", "_share_underline_tensor_to")
def test_a_lazy_parameter_adopts_memory():
    with paddle.LazyGuard():
        weight = nn.Linear(1, 2).weight
    assert not tensors.has_values(weight)
    tensors.adopt_values(weight, values := paddle.ones([1, 2]))
    assert tensors.has_values(weight)
    assert weight.data_ptr() == values.data_ptr()


@contract("_init_func")
def test_a_lazy_parameter_keeps_its_initializer():
    with paddle.LazyGuard():
        weight = nn.Linear(1, 1).weight
    weight._init_func = nn.initializer.Constant(5.0)
    weight.initialize()
    assert weight.item() == 5


@contract("default_cpu_generator", "random")
def test_the_hosts_generator_follows_the_seed():
    draws = []
    for seed in (1, 1, 2):
        paddle.seed(seed)
        draws.append([core.default_cpu_generator().random() for _ in range(2)])
    assert draws[0] == draws[1] != draws[2]
    assert len(set(draws[0])) == 2


@contract("GeneratorState", "get_state", "__getstate__")
def test_a_generators_state_is_a_tuple_of_plain_values():
    paddle.seed(7)
    paddle.rand([3])
    state = core.default_cpu_generator().get_state()
    assert isinstance(state, generators.GeneratorState)
    device, seed, _, *engine = state.__getstate__()
    assert (device, seed) == (-1, 7)
    if not engine:  # As in 2.6.
        with pytest.raises(ValueError, match="cannot store or restore"):
            generators.fields_of(state)
        return
    fields, expected = generators.fields_of(state), paddle.rand([3]).tolist()
    paddle.set_rng_state([generators.state_from(fields)])
    assert paddle.rand([3]).tolist() == expected


@contract("unique_name", "ids")
def test_a_parameters_name_counts_the_layers_before_it():
    nn.Linear(1, 1)
    count = unique_name.generator.ids["linear"]
    assert nn.Linear(1, 1).weight.name == f"linear_{count}.w_0"


@contract("set_insertion_point", "reset_insertion_point_to_end", since=(3, 0))
def test_an_operator_can_go_before_another():
    with static_program("cpu"):
        x = paddle.static.data("x", [2])
        paddle.pir.set_insertion_point(paddle.sin(x).get_defining_op())
        paddle.cos(x)
        paddle.pir.reset_insertion_point_to_end()
        paddle.tan(x)
        names = [op.name() for op in paddle.static.default_main_program().global_block().ops]
    assert names[1:] == ["pd_op.cos", "pd_op.sin", "pd_op.tan"]


@contract("_place")
def test_a_scopes_tensor_knows_its_place():
    with static_program("cpu") as run:
        weight = paddle.static.create_parameter([1], "float32")
        run({}, [weight + 1])
        assert (
            paddle.static.global_scope().find_var(weight.name).get_tensor()._place().is_cpu_place()
        )


@contract("_C_ops", "_run_custom_op", "parse_op_info", "LayerHelper")
def test_a_custom_operator_runs_by_name():
    name, ids = "paddle_moe_number_count", np.array([1, 1, 0])
    assert operators.run_custom_op(name, paddle.to_tensor(ids), 2)[0].tolist() == [1, 2]
    with static_program("cpu") as run:
        counts = operators.append_op(name, [paddle.static.data("ids", [3], "int64")], [2])
        assert run({"ids": ids}, counts)[0].tolist() == [1, 2]


@contract("_forward_pre_hooks", "_forward_post_hooks")
def test_a_layer_lists_its_hooks():
    layer = nn.Tanh()
    layer.register_forward_pre_hook(print)
    hook = layer.register_forward_post_hook(print)
    assert (len(layer._forward_pre_hooks), len(layer._forward_post_hooks)) == (1, 1)
    hook.remove()
    assert not layer._forward_post_hooks


@contract("_approximate")
def test_gelu_keeps_its_form():
    assert [nn.GELU(tanh)._approximate for tanh in (False, True)] == [False, True]


@contract("_apply", "_state_dict_impl", "_obtain_parameters_buffers")
def test_a_parent_goes_through_each_sublayers_own_methods():
    calls = []

    class Child(nn.Layer):
        def _apply(self, function, device, dtype, *args, **kwargs):
            calls.append(device is not None)

        def _state_dict_impl(self, state, _, prefix, *args, **kwargs):
            state[prefix + "saved"] = None
            return state

        def _obtain_parameters_buffers(self, state, _, prefix):
            state[prefix + "broadcast"] = None
            return state

    parent = nn.Sequential(Child())
    parent.to(device="cpu")
    assert calls == [True]
    assert list(parent.state_dict()) == ["0.saved"]
    assert list(parent._obtain_parameters_buffers()) == ["0.broadcast"]


@contract("_cast_to_low_precision", since=(3, 0))
def test_a_layer_can_be_exempt_from_decorate():
    from paddle.amp.auto_cast import amp_initialize

    layers = [nn.Linear(1, 1) for _ in range(2)]
    layers[0]._cast_to_low_precision = False
    amp_initialize([nn.Sequential(*layers)], "bfloat16", None)  # `decorate` skips it on a CPU.
    assert [tensors.dtype_name(layer.weight) for layer in layers] == ["float32", "bfloat16"]


@contract("_unset_fake_empty")
def test_a_cleared_gradient_can_be_kept_where_it_is():
    weight = paddle.create_parameter([4], "float32")
    weight.sum().backward()
    first = weight.grad.detach()
    weight.clear_gradient()
    fused_buffers.keep_gradients_in_place([weight])
    (3 * weight).sum().backward()
    assert (weight.grad.data_ptr(), first.tolist()) == (first.data_ptr(), [3] * 4)


@contract("_sub_layers")
def test_a_layer_lists_a_sublayer_under_each_name():
    inner = nn.Tanh()
    assert layers.children_of(nn.Sequential(inner, inner)) == {"0": inner, "1": inner}
