"""What the tests share: backends, conversions, and a layer paired with its float64 reference."""

import contextlib
from typing import NamedTuple

import numpy as np
import paddle
from paddle.device.cuda.graphs import CUDAGraph

import reference
from paddle_moe import MoE, RouterOptions
from paddle_moe._paddle.tensors import dtype_name

# A 16-bit result is rounded up to six times on its way; these allow about 2.5 units of rounding.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1.25e-3, "bfloat16": 1e-2}
# Which letter follows "a" depends on the one before it, which a bigram model cannot see.
DEMO_TEXT = "bab cac dad faf naïve\n" * 200


class Backend(NamedTuple):
    device: str
    dtype: str
    gemm: str = "auto"

    def __str__(self):
        return "-".join(self)

    @property
    def tolerance(self):
        return TOLERANCES[self.dtype]


DEVICES = ["cpu", "gpu"] if paddle.device.cuda.device_count() else ["cpu"]
PLAIN_BACKENDS = [Backend(device, "float32") for device in DEVICES]
BACKENDS = [*PLAIN_BACKENDS, Backend("cpu", "float64"), Backend("cpu", "bfloat16")]
if "gpu" in DEVICES:
    # NVIDIA_TF32_OVERRIDE alone lets a rare process multiply in TF32 all the same.
    paddle.base.core.set_cublas_switch(False)
    BACKENDS += [
        Backend("gpu", dtype, gemm)
        for dtype in ("float16", "bfloat16")
        for gemm in ("auto", "portable")
    ]


def to_tensor(values, dtype=None, trainable=False):
    values = np.asarray(values)
    if dtype == "bfloat16":  # Paddle reads uint16 as bfloat16.
        values = (values.astype("float32").view("uint32") >> 16).astype("uint16")
    elif dtype:
        values = values.astype(dtype)
    return paddle.to_tensor(values, stop_gradient=not trainable)


def to_float64(tensor):
    if 0 in tensor.shape:
        return np.zeros(tensor.shape)
    values = tensor.numpy()
    if dtype_name(tensor) == "bfloat16":
        values = (values.astype("uint32") << 16).view("float32")
    return values.astype("float64")


def assert_close(actual, expected, tolerance, name="result"):
    actual = actual if isinstance(actual, np.ndarray) else to_float64(actual)
    assert actual.shape == np.shape(expected), name
    error, size = np.linalg.norm(actual - expected), np.linalg.norm(expected)
    assert error <= tolerance * size, f"{name}: error {error:.3g} on a norm of {size:.3g}"


@contextlib.contextmanager
def static_program(device):
    """Build a program; the yielded function runs it."""
    paddle.enable_static()
    main, startup = paddle.static.Program(), paddle.static.Program()
    executor = paddle.static.Executor(paddle.CUDAPlace(0) if device == "gpu" else paddle.CPUPlace())
    started = []

    def run(feed, fetch):
        if not started:
            started.append(executor.run(startup))
        return executor.run(main, feed=feed, fetch_list=fetch)

    try:
        with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
            yield run
    finally:
        paddle.disable_static()


def in_the_scope(parameters):
    """Fetching a parameter that the run moves to a GPU and updates may give its old value."""
    if paddle.get_device() != "cpu":
        paddle.device.synchronize()
    find = paddle.static.global_scope().find_var
    return {name: np.array(find(p.name).get_tensor()) for name, p in parameters.items()}


def parameters_of(moe):
    """The layer's parameters, by the reference's names."""
    return {"router": moe.router.weight, **dict(moe.experts.named_parameters())}


class Case:
    """A layer with random weights, a random input and a random output gradient."""

    def __init__(self, backend, tokens=50, sizes=(32, 48, 6, 2), options=None, **kwargs):
        self.backend, self.rng = backend, np.random.default_rng(0)
        paddle.set_default_dtype(backend.dtype)
        self.moe = MoE(*sizes, router=RouterOptions(**options or {}), gemm=backend.gemm, **kwargs)
        paddle.set_default_dtype("float32")
        self.parameters = parameters_of(self.moe)
        for name, parameter in self.parameters.items():
            scale = 0.5 if "bias" in name else parameter.shape[-2] ** -0.5
            parameter.copy_(self.random(parameter.shape, scale), True)
        shape = [*np.atleast_1d(tokens), sizes[0]]
        self.x, self.y_grad = self.random(shape), self.random(shape)
        self.x.stop_gradient = False

    def random(self, shape, scale=1.0):
        return to_tensor(scale * self.rng.standard_normal(shape), self.backend.dtype)

    def weights(self):
        return {name: to_float64(value) for name, value in self.parameters.items()}

    def rows(self, tensor):
        return to_float64(tensor).reshape(-1, tensor.shape[-1])

    def expected(self, aux_grad=0.0, **overrides):
        router = self.moe.router
        settings = {
            "activation": self.moe.experts.activation,
            "top_k": router.top_k,
            "renormalize": router.top_k > 1 and router.options.renormalize is not False,
            "balance_weight": router.options.balance_loss,
        }
        x, y_grad = self.rows(self.x), self.rows(self.y_grad)
        return reference.layer(x, self.weights(), y_grad, aux_grad, **settings | overrides)

    def backward(self, y):
        paddle.autograd.backward([y], [self.y_grad])

    def objective(self, y, dtype):
        """A scalar whose gradient with respect to y is y_grad."""
        row, column = y.astype(dtype).reshape([1, -1]), self.y_grad.astype(dtype).reshape([-1, 1])
        return paddle.matmul(row, column).sum()

    def results(self, y):
        leaves = {"x": self.x, **self.parameters}
        grads = {name: leaf.grad for name, leaf in leaves.items() if not leaf.stop_gradient}
        return {"y": y, **grads}

    def step(self, layer=None):
        for leaf in [self.x, *self.parameters.values()]:
            leaf.clear_gradient(False)
        y = (layer or self.moe)(self.x)
        self.backward(y)
        return self.results(y)

    def check(self, results, expected=None, tolerance=None):
        expected = expected or self.expected()
        for name, actual in results.items():
            wanted = expected[name].reshape(self.x.shape) if name in ("x", "y") else expected[name]
            assert_close(actual, wanted, tolerance or self.backend.tolerance, name)


@contextlib.contextmanager
def captured_step(case):
    """Give a CUDA graph of the case's step, and the results that each replay overwrites."""
    case.step()
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        results = case.step()
    finally:
        graph.capture_end()
    yield graph, results
    graph.reset()
