"""The check of our declarations against Paddle's NCCL header sees each kind of mistake."""

import runpy
from pathlib import Path

import paddle
import pytest

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools/check_nccl_declarations.py"))


def differences_with(mistakes, folder):
    header = TOOL["OURS"].read_text()
    for right, wrong in mistakes.items():
        assert right in header
        header = header.replace(right, wrong)
    (folder / "ours.h").write_text(header)
    return TOOL["differences"](Path(paddle.__file__).parent, folder / "ours.h")


def test_each_wrong_declaration_is_named_and_no_right_one(tmp_path):
    mistakes = {
        "NCCLCommContext final : public": "NCCLCommContext final : public std::exception, public",
        "{ ncclSum }": "{ ncclSum = 1 }",
        "void GroupStart": "int GroupStart",
        "void GroupEnd": "static void GroupEnd",
        "Recv(DenseTensor*, const int64_t& count": "Recv(DenseTensor*, int64_t count",
    }
    named = [found.partition(":")[0] for found in differences_with(mistakes, tmp_path)]
    wrong = ("offset of CommContext", "ncclSum", "GroupStart", "GroupEnd", "Recv")
    assert named == [f"we declare {name}" for name in wrong]


def test_a_method_that_paddle_lacks_is_named(tmp_path):
    (found,) = differences_with({"GroupEnd": "GroupFinish"}, tmp_path)
    assert "GroupFinish" in found


def test_a_header_without_the_class_does_not_pass(tmp_path):
    with pytest.raises(SystemExit, match="declares no method"):
        differences_with({"class NCCLCommContext": "class Other"}, tmp_path)
