"""Tensors on a GPU are saved and loaded bit for bit, whatever their dtype and strides."""

import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep
from devices import MIB, assert_same, bits, random_bits
from shardkeep import _core
from shardkeep._adapters._hugging_face._frozen import _digests
from shardkeep._devices import _ranges
from shardkeep._ranks import _session
from shardkeep._state import _arrays, _tensors
from shardkeep._state._description import Description
from shardkeep._state._layout import Local, box_at

SAVES = {
    "blocking": shardkeep.save,
    "asynchronous": lambda *args: shardkeep.async_save(*args).wait(),
    "background": lambda *args: shardkeep.async_save(*args, background_copy=True).wait(),
}
each_save = pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)


def random_view(rng, dtype, most=9):
    """Returns a random tensor with permuted dimensions, gaps and an offset."""
    shape = [rng.randint(1, most) for _ in range(rng.randint(0, 4))]
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    base = random_bits([n * step + 1 for n, step in zip(shape, steps, strict=True)], dtype)
    cuts = tuple(slice(1, None, step) for step in steps)
    return base[cuts].permute(rng.sample(range(len(shape)), len(shape)))


def zeros_like(tensor):
    """Returns a host tensor with the strides of `tensor`, and zeros in all of its storage."""
    storage = torch.zeros(tensor.untyped_storage().nbytes(), dtype=torch.uint8).untyped_storage()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *place)


def assert_round_trip(device, save, values):
    save(device.put_all(values), "saved")
    assert_same(shardkeep.load("saved"), values)
    targets = device.put_all({name: zeros_like(each) for name, each in values.items()})
    shardkeep.load(targets, "saved")
    assert_same(targets, values)


@each_save
def test_every_dtype_keeps_its_bits(device, save):
    values = {}
    for name, dtype in _tensors._DTYPES.items():
        values[f"{name} dense"] = random_bits((3, 5), dtype)
        values[f"{name} transposed"] = random_bits((270, 250), dtype).T
        values[f"{name} empty"] = torch.empty((0, 2), dtype=dtype)
        if name != "F4":
            values[f"{name} scalar"] = random_bits((), dtype)
    assert len(values) >= 70
    assert_round_trip(device, save, values)


@each_save
def test_views_of_any_strides_keep_their_order(device, save, monkeypatch):
    monkeypatch.setattr(_ranges, "CHUNK_BYTES", 512)
    rng = random.Random(1)
    dtypes = [torch.uint8, torch.bfloat16, torch.float32, torch.complex64]
    assert_round_trip(device, save, {f"t{n}": random_view(rng, dtypes[n % 4]) for n in range(40)})


def test_any_range_of_a_view_is_its_row_major_bytes(device, monkeypatch):
    monkeypatch.setattr(_ranges, "CHUNK_BYTES", 64)
    for seed in range(60):
        rng = random.Random(seed)
        view = random_view(rng, rng.choice([torch.int8, torch.float16, torch.float64]), most=5)
        begin, end = sorted(rng.sample(range(view.nbytes + 1), 2))
        found = torch.cat(list(_ranges.read(device.put(view), begin, end))).cpu()
        assert found.numpy().tobytes() == bits(view).numpy().tobytes()[begin:end], seed


def test_load_leaves_the_gaps_of_a_view_alone(device):
    values, around = random_bits((40, 30)), random_bits((31, 81))
    shardkeep.save({"t": values}, "saved")
    target = device.put(around)
    shardkeep.load({"t": target[1:, 1::2].T}, "saved")
    around.view(torch.int32)[1:, 1::2] = bits(values).T
    assert_same({"t": target}, {"t": around})


@each_save
def test_views_that_are_lazy_or_expanded_are_saved_as_their_values(device, save):
    def views(numbers):
        return {
            "conj": numbers.conj(),
            "neg": numbers.conj().imag,
            "wide": numbers[0].expand(900, -1),
        }

    numbers = torch.randn(300, 100, dtype=torch.complex64)
    save(views(device.put(numbers)), "saved")
    assert_same(shardkeep.load("saved"), views(numbers))
    target = device.put(torch.zeros_like(numbers))
    shardkeep.load({"conj": target.conj()}, "saved")
    assert_same({"t": target}, {"t": numbers})
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"'wide'.*stride of 0"):
        shardkeep.load(views(target), "saved")


@each_save
def test_tensors_that_span_several_buffers_arrive_whole(device, save):
    values = {
        "odd": random_bits((3,), torch.uint8),
        "dense": random_bits((9 * MIB + 3,), torch.int16),
        "strided": random_bits((1201, 3703)).T,
    }
    assert_round_trip(device, save, values)


@each_save
def test_state_may_span_the_host_and_two_gpus(device, save):
    values = {name: random_bits((200, 300)) for name in "abcd"}

    def spread(tensors):
        a, b, c, d = tensors.values()
        return {"a": device.put(a, 1), "b": b.clone(), "c": device.put(c, 0), "d": device.put(d, 1)}

    save(spread(values), "saved")
    targets = spread({name: zeros_like(each) for name, each in values.items()})
    shardkeep.load(targets, "saved")
    assert_same(targets, values)


def test_tensor_may_have_pieces_on_the_host_and_on_a_gpu(device):
    """Megatron's optimizer holds such tensors when it offloads only some layers."""
    values = random_bits((4, 50))
    shardkeep.save({"t": values}, "saved")
    rows = [torch.zeros(1, 50) for _ in range(4)]
    rows[1:3] = map(device.put, rows[1:3])
    description = Description(loading=True)
    for number, row in enumerate(rows):
        description.add_tensor("t", Local(row, (4, 50), box_at((number, 0), (1, 50))))
    options = _core.LoadOptions(True, [], [], [], False, [])
    _core.load(description.core, _session.alone().open(b"saved"), options)
    assert torch.equal(torch.cat(list(map(bits, rows))), bits(values))


def test_load_casts_fills_a_shard_and_keeps_ties(device):
    values = torch.randn(64, 48)
    shardkeep.save({"w": values, "tied": values, "part": values + 1}, "saved")
    weight = device.put(torch.zeros(64, 48, dtype=torch.bfloat16))
    part = device.put(torch.zeros(64, 10))
    state = {"w": weight, "tied": weight, "part": shardkeep.Sharded(part, (64, 48), (0, 7))}
    shardkeep.load(state, "saved", cast=True)
    assert_same({"w": weight, "p": part}, {"w": values.bfloat16(), "p": values[:, 7:17] + 1})


def test_load_fills_parameters_and_tensors_of_inference_mode(device):
    values = {"a": torch.randn(5, 7), "b": torch.randn(5, 7)}
    shardkeep.save(values, "saved")
    with torch.inference_mode():
        frozen = device.put(torch.zeros(7, 5).T)
    targets = {"a": torch.nn.Parameter(device.put(torch.zeros(5, 7))), "b": frozen}
    shardkeep.load(targets, "saved")
    assert_same(targets, values)


def test_dcp_saves_and_loads_through_the_package(device):
    values = {"a": random_bits((70, 90)).T, "b": random_bits((11,), torch.bfloat16)}
    dcp.save(device.put_all(values), storage_writer=shardkeep.dcp.StorageWriter("saved"))
    assert_same(shardkeep.load("saved"), values)
    targets = device.put_all({name: zeros_like(each) for name, each in values.items()})
    dcp.load(targets, storage_reader=shardkeep.dcp.StorageReader("saved"))
    assert_same(targets, values)


def fingerprint(array):
    description = Description(loading=False)
    description.add_tensor("t", _arrays.locate("t", array))
    return _core.fingerprints(description.core, "t")


def test_gpu_and_host_agree_on_fingerprints(device, monkeypatch):
    monkeypatch.setattr(_ranges, "CHUNK_BYTES", 32 << 10)
    for seed in range(25):
        rng = random.Random(seed)
        view = random_view(rng, rng.choice([torch.uint8, torch.bfloat16, torch.int64]), most=24)
        assert fingerprint(device.put(view)) == fingerprint(view), seed
    unaligned = random_bits((100_001,), torch.uint8)[1:]
    assert fingerprint(device.put(unaligned)) == fingerprint(unaligned)


def test_fingerprint_changes_with_any_bit_and_with_the_order():
    values = np.random.default_rng(0).standard_normal((3, 4096), np.float32)
    variants = [values, values[::-1], values[:, ::-1], -values, np.roll(values, 1)]
    for bit in range(32):
        flipped = values.copy()
        flipped.view(np.uint32)[bit % 3, 4095 - bit] ^= np.uint32(1 << bit)
        variants.append(flipped)
    assert len({tuple(fingerprint(each)) for each in variants}) == len(variants)


def test_digest_of_a_frozen_weight_is_the_one_that_a_save_stores(device):
    values = {"a": random_bits((1500, 1500)).T, "b": random_bits((3,))}
    assert _digests(device.put_all(values)) == _digests(values)
