import gc
import os

import hypothesis
import paddle
import pytest
from support import BACKENDS, DEVICES, PLAIN_BACKENDS

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Else Paddle's own float32 products keep 10 bits.
if not paddle.__version__.startswith(("2.", "3.0.")):
    os.environ["STRICT_MODE"] = "1"  # `to_static` raises where it would fall back to dygraph.

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also test past 2**31 elements")
    parser.addoption("--jobs", type=int, default=40, help="how many random jobs to run")


def pytest_collection_finish():
    gc.freeze()  # The bytecode tracer collects garbage all the time, and would scan every import.


def pytest_runtest_setup(item):
    if "huge" in item.keywords and not item.config.getoption("--huge"):
        pytest.skip("needs --huge")


@pytest.fixture(autouse=True)
def fresh_state():
    paddle.set_device("cpu")
    paddle.seed(0)
    yield
    paddle.disable_static()
    paddle.set_default_dtype("float32")


@pytest.fixture(params=DEVICES)
def device(request):
    paddle.set_device(request.param)
    return request.param


@pytest.fixture(params=BACKENDS, ids=str)
def backend(request):
    """Every device, type and set of kernels that this machine has."""
    paddle.set_device(request.param.device)
    return request.param


@pytest.fixture(params=PLAIN_BACKENDS, ids=str)
def plain_backend(request):
    """float32 on every device."""
    paddle.set_device(request.param.device)
    return request.param


@pytest.fixture
def gpu():
    if "gpu" not in DEVICES:
        pytest.skip("needs a GPU")
    paddle.set_device("gpu")


@pytest.fixture
def no_earlier_traces():
    """Paddle gives up on a function that it has traced twenty times."""
    from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

    OpcodeExecutorCache().clear()
