"""verify --finite names the tensors that hold NaN or inf."""

import numpy as np
import pytest

from checkpoints import Tensor, tensor, write_safetensors
from harness import DEEPSPEED_CASES, MEGATRON_CASES, fixture, report, shardkeep


def found_in(path, **options):
    listed = report("verify", path, "--finite", status=1, **options)["non_finite"]
    return {each["name"]: (each["nan"], each["inf"], each["first"]) for each in listed}


def test_every_bit_pattern_is_judged_by_its_own_dtype():
    words, octets = np.arange(2**16, dtype="u2").tobytes(), bytes(range(256))
    tensors = {dtype: Tensor(dtype, (2**16,), words) for dtype in ["F16", "BF16", "I16"]}
    for dtype in ["F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "U8"]:
        tensors[dtype] = Tensor(dtype, (256,), octets)
    tensors["F4"] = Tensor("F4", (512,), octets)
    assert found_in(write_safetensors("all.safetensors", tensors)) == {
        "F16": (2046, 2, [0x7C00]),
        "BF16": (254, 2, [0x7F80]),
        "F8_E4M3": (2, 0, [0x7F]),
        "F8_E5M2": (6, 2, [0x7C]),
        "F8_E4M3FNUZ": (1, 0, [0x80]),
        "F8_E5M2FNUZ": (1, 0, [0x80]),
        "F8_E8M0": (1, 0, [0xFF]),
    }


@pytest.mark.parametrize("ranks", [None, 2])
def test_values_are_counted_and_the_first_is_placed(ranks):
    wide = np.full((1500, 1001), np.finfo("f4").max)
    wide[1400, 7], wide[1499, 1000] = -np.inf, np.nan
    tensors = {"f32": tensor(wide), "f64": tensor(wide, "F64"), "fine": tensor(wide[:9])}
    tensors |= {"c64": tensor([1, complex(0, np.nan)], "C64"), "loss": tensor(np.inf)}
    shardkeep("reshard", write_safetensors("in.safetensors", tensors), "cut", "--layout", "dp=3")
    assert found_in("cut", ranks=ranks) == {
        "f32": (1, 1, [1400, 7]),
        "f64": (1, 1, [1400, 7]),
        "c64": (1, 0, [1]),
        "loss": (0, 1, []),
    }
    text = shardkeep("verify", "cut", "--finite", status=1).stdout
    assert "'loss'" in text
    assert "'fine'" not in text
    shardkeep("verify", "cut")


@pytest.mark.parametrize("case", DEEPSPEED_CASES + MEGATRON_CASES)
def test_healthy_training_state_is_finite(case):
    assert report("verify", fixture(case), "--finite")["non_finite"] == []
