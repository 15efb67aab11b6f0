"""With `keep_quantized`, experts hold a checkpoint's own codes and scales."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import tiny_models
from numpy.testing import assert_array_equal
from support import assert_close, to_float64
from support.quantized import E2M1, matrices_of
from tiny_models import BLOCK, random_tensors, write_model

from paddle_moe import Experts, MoE, export_pretrained

WIDTH = 192  # A block and a half.


@pytest.fixture(autouse=True)
def wide_models(monkeypatch):
    monkeypatch.setattr(tiny_models, "D_MODEL", WIDTH)
    monkeypatch.setattr(tiny_models, "D_HIDDEN", WIDTH)


def fp8_tensors(block=(128, 128), only="_proj"):
    tensors, random = random_tensors("deepseek_v3"), np.random.default_rng(1)
    for key in [key for key in tensors if only in key]:
        tensors[key] = (tensors[key] * 300).astype(ml_dtypes.float8_e4m3fn)
        counts = [-(-tiny_models.D_MODEL // size) for size in block]
        tensors[f"{key}_scale_inv"] = random.uniform(5e-4, 2e-3, counts).astype("float32")
    return tensors


def write_fp8(folder, tensors, block=(128, 128), **more):
    settings = {"quant_method": "fp8", "weight_block_size": list(block), **more}
    return write_model(folder, "deepseek_v3", tensors, quantization_config=settings)


def mxfp4_tensors():
    tensors, random = random_tensors("gpt_oss"), np.random.default_rng(1)
    for key in [key for key in tensors if key.endswith("_proj")]:
        count, d_in, d_out = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = random.integers(0, 256, (count, d_out, d_in // 32, 16), "uint8")
        tensors[f"{key}_scales"] = random.integers(118, 123, (count, d_out, d_in // 32), "uint8")
    return tensors


def write_mxfp4(folder, tensors):
    return write_model(folder, "gpt_oss", tensors, quantization_config={"quant_method": "mxfp4"})


def assert_computes_as_when_expanded(kept, folder):
    x = tiny_models.tokens()
    assert_close(kept(x), to_float64(MoE.from_pretrained(folder, 0)(x)), 1e-5)


@pytest.mark.parametrize("block", [(128, 128), (16, 64)])
def test_fp8(tmp_path, device, block):
    folder = write_fp8(tmp_path, tensors := fp8_tensors(block), block)
    moe = MoE.from_pretrained(folder, 0, keep_quantized=True)

    def stored(name):
        key = f"{BLOCK}{name}_proj.weight"
        scales = np.kron(tensors[f"{key}_scale_inv"], np.ones(block))[:WIDTH, :WIDTH]
        return (tensors[key].astype(float) * scales).T

    for experts, slot, name in [
        (moe.experts, 4, "experts.4"),
        (moe.shared.expert, 0, "shared_experts"),
    ]:
        up, down = (matrices[slot] for matrices in matrices_of(experts).values())
        assert_array_equal(up, np.hstack([stored(f"{name}.gate"), stored(f"{name}.up")]))
        assert_array_equal(down, stored(f"{name}.down"))
    assert_computes_as_when_expanded(moe, folder)


@pytest.mark.parametrize("keep", [False, True])
def test_fp8_scales_as_exponents_in_bytes(tmp_path, keep):
    floats, exponents = fp8_tensors(), {}
    for key in [key for key in floats if key.endswith("_scale_inv")]:
        _, powers = np.frexp(floats[key])
        floats[key], exponents[key] = np.exp2(powers, dtype="float32"), (powers + 127).astype("u1")
    folder = write_fp8(tmp_path / "bytes", floats | exponents, scale_fmt="ue8m0")
    moe = MoE.from_pretrained(folder, 0, keep_quantized=keep)
    assert_computes_as_when_expanded(moe, write_fp8(tmp_path / "floats", floats))


def test_an_fp8_model_is_expanded_to_train_in_fp8(tmp_path, monkeypatch):
    for width in ("D_MODEL", "D_HIDDEN"):
        monkeypatch.setattr(tiny_models, width, 128)
    folder, x = write_fp8(tmp_path, fp8_tensors()), tiny_models.tokens()
    plain, fp8 = (to_float64(MoE.from_pretrained(folder, 0, precision=p)(x)) for p in (None, "fp8"))
    assert 0.005 < np.linalg.norm(fp8 - plain) / np.linalg.norm(plain) < 0.08
    with pytest.raises(ValueError, match="needs float weights, but keep_quantized is True"):
        MoE.from_pretrained(folder, 0, keep_quantized=True, precision="fp8")


def test_mxfp4(tmp_path, device):
    folder = write_mxfp4(tmp_path, tensors := mxfp4_tensors())
    moe = MoE.from_pretrained(folder, 0, keep_quantized=True)
    blocks, scales = (
        tensors[f"{BLOCK}experts.gate_up_proj_{part}"] for part in ("blocks", "scales")
    )
    codes = np.stack([blocks % 16, blocks // 16], -1).reshape(*scales.shape, 32)
    values = np.concatenate([E2M1, -E2M1])[codes] * 2.0 ** (scales[..., None] - 127.0)
    values = values.reshape(-1, 2 * WIDTH, WIDTH).swapaxes(1, 2)
    wanted = np.concatenate([values[..., ::2], values[..., 1::2]], -1)
    assert_array_equal(matrices_of(moe.experts)["up_weight"], wanted)
    assert_computes_as_when_expanded(moe, folder)


def test_what_the_files_hold_as_floats_stays_so(tmp_path):
    folder = write_fp8(tmp_path, fp8_tensors(only=".experts."))
    moe = MoE.from_pretrained(folder, 0, keep_quantized=True)
    assert (moe.experts.format, type(moe.shared.expert)) == ("fp8", Experts)
    assert_computes_as_when_expanded(moe, folder)


def test_the_expanded_weights_never_exist_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "NUM_EXPERTS", 128)
    monkeypatch.setitem(tiny_models.CONFIGS, "gpt_oss", {"num_local_experts": 128})
    folder, all_tiles = write_mxfp4(tmp_path, mxfp4_tensors()), 128 * 3 * WIDTH**2 * 4.25 / 8
    tracemalloc.start()
    try:
        MoE.from_pretrained(folder, 0, "bfloat16", keep_quantized=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < all_tiles  # NumPy's memory, which comes on top of the tensors'.


def spoiled(tensors, ending, value):
    next(values for key, values in tensors.items() if key.endswith(ending)).flat[0] = value
    return tensors


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda f: write_fp8(f, fp8_tensors((8, 64)), (8, 64)), "multiples of 16 outputs by 64"),
        (lambda f: write_fp8(f, fp8_tensors((16, 96)), (16, 96)), "multiples of 16 outputs by 64"),
        (lambda f: write_fp8(f, fp8_tensors(only="down_proj")), "one format for all the matrices"),
        (lambda f: write_fp8(f, spoiled(fp8_tensors(), "proj.weight", np.nan)), "holds NaN"),
        (lambda f: write_fp8(f, spoiled(fp8_tensors(), "scale_inv", 300)), "scales up to 128"),
        (lambda f: write_mxfp4(f, spoiled(mxfp4_tensors(), "scales", 255)), "holds NaN"),
        (lambda f: write_mxfp4(f, spoiled(mxfp4_tensors(), "scales", 143)), r"up to 2\*\*15"),
    ],
)
def test_what_cannot_be_kept(tmp_path, write, message):
    with pytest.raises(ValueError, match=message):
        MoE.from_pretrained(write(tmp_path), 0, keep_quantized=True)


def test_a_width_that_cannot_be_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_models, "D_MODEL", 96)
    with pytest.raises(ValueError, match="multiples of 64, but layer 0 of"):
        MoE.from_pretrained(write_mxfp4(tmp_path, mxfp4_tensors()), 0, keep_quantized=True)


def test_a_quantised_block_is_not_exported(tmp_path):
    folder = write_mxfp4(tmp_path / "source", mxfp4_tensors())
    moe = MoE.from_pretrained(folder, 0, keep_quantized=True)
    with pytest.raises(ValueError, match=r"blocks\[0\] is quantised"):
        export_pretrained({0: moe}, folder, tmp_path / "export")
