"""Tests tensors that are made of other tensors, by themselves and inside DTensors."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.optim import Adam4bit, Adam8bit, AdamFp8
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import shardkeep
from jobs import on_ranks
from states import exact


class Scaled(torch.Tensor):
    """A tensor subclass whose values are `codes * scale * gain`."""

    def __new__(cls, codes, scale, gain):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale, gain):
        self.codes, self.scale, self.gain = codes, scale, gain

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.gain

    @staticmethod
    def __tensor_unflatten__(inner, gain, size, stride):
        return Scaled(inner["codes"], inner["scale"], gain)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, keywords=None):
        assert function in (torch.ops.aten.view.default, torch.ops.aten.detach.default)
        return Scaled(arguments[0].codes, arguments[0].scale, arguments[0].gain)


def contents(tensor):
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not hasattr(tensor, "__tensor_flatten__"):
        data = tensor.detach().flatten().view(torch.uint8).numpy().tobytes()
        return tensor.dtype, tensor.shape, data
    return type(tensor), [contents(getattr(tensor, key)) for key in tensor.__tensor_flatten__()[0]]


def scaled(gain=2.0):
    inner = Scaled(torch.rand(2, 3), torch.rand(()), 1.0)
    return Scaled(inner, torch.rand(2, 1), gain)


def test_nested_and_tied_subclasses_load_in_place():
    used, fresh = scaled(), scaled()
    shardkeep.save({"a": used, "b": used, "own": shardkeep.PerRank(used)}, "saved")
    own = scaled()
    shardkeep.load({"a": fresh, "b": fresh, "own": shardkeep.PerRank(own)}, "saved")
    assert contents(fresh) == contents(own) == contents(used)


def test_subclass_is_never_loaded_in_part_or_with_another_meaning():
    shardkeep.save({"w": scaled(), "plain": torch.ones(2, 3)}, "saved")
    fresh = scaled()
    before = contents(fresh)
    for state, options, reason in [
        ({"w": scaled(gain=3.0)}, {}, "attributes 2.0, but has 3.0"),
        ({"plain": fresh}, {}, "before you quantize"),
        ({"w": fresh}, {"exclude": "*.scale"}, "Add 'w"),
        ({"w": fresh}, {"exclude": "*w"}, "Add 'w"),
        ({"w": fresh}, {"include": "*w"}, "Add 'w"),
        ({"w": torch.ones(2, 3)}, {}, "'w'"),
    ]:
        with pytest.raises(shardkeep.Error, match=reason):
            shardkeep.load(state, "saved", **options)
    shardkeep.load({"w": fresh, "plain": None}, "saved", exclude="w.*")
    assert contents(fresh) == before


def float8_model():
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(nn.Sequential(nn.Linear(32, 16)), config=config)


def test_float8_weights_are_ordinary_tensors_and_their_moments_too():
    used, fresh, plain = float8_model(), float8_model(), nn.Sequential(nn.Linear(32, 16))
    optimizers = [torch.optim.Adam(model.parameters()) for model in (used, fresh)]
    used(torch.randn(16, 32)).sum().backward()
    optimizers[0].step()
    shardkeep.save({"model": used, "optimizer": optimizers[0]}, "saved")
    fresh[0].weight._precomputed_scale = torch.tensor(7.0)
    shardkeep.load({"model": fresh, "optimizer": optimizers[1]}, "saved")
    shardkeep.load({"model": plain}, "saved")
    assert contents(fresh[0].weight) == contents(used[0].weight)
    assert torch.equal(plain[0].weight, used[0].weight._tensor)
    assert exact(optimizers[1].state_dict()) == exact(optimizers[0].state_dict())


def test_quantized_model_comes_back():
    used, fresh = (nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)) for _ in range(2))
    for model in (used, fresh):
        quantize_(model, Int8WeightOnlyConfig())
    shardkeep.save(used, "saved")
    shardkeep.load(fresh, "saved")
    assert list(map(contents, fresh.parameters())) == list(map(contents, used.parameters()))


def low_bit(kind, shapes, mesh=None, dim=0, dtype=torch.float32):
    torch.manual_seed(0)
    values = [torch.randn(shape, dtype=dtype) for shape in shapes]
    if mesh:
        values = [distribute_tensor(v, mesh, [Shard(dim)], src_data_rank=None) for v in values]
    model = nn.ParameterList(values)
    return {"model": model, "optimizer": kind(model.parameters())}


def stepped(state):
    """Returns the parameters and the moments after one more step."""
    for each in state["model"]:
        each.grad = each.detach().sin()
    # torchao compiles each step, which would take seconds.
    with mock.patch("torch.compile", lambda function, **_: function):
        state["optimizer"].step()
    return held(state)


def held(state):
    moments = [list(map(contents, each.values())) for each in state["optimizer"].state.values()]
    return list(map(contents, state["model"])), moments


@pytest.mark.parametrize("kind", [Adam8bit, Adam4bit, AdamFp8])
def test_fresh_low_bit_optimizer_resumes_exactly(kind):
    used, fresh = (low_bit(kind, [(64, 64), (5,)], dtype=torch.bfloat16) for _ in range(2))
    stepped(used)
    shardkeep.save(used, "saved")
    shardkeep.load(fresh, "saved")
    assert held(fresh) == held(used)
    assert stepped(fresh) == stepped(used)


def resume_in_per_rank(mesh):
    used, fresh = (low_bit(Adam8bit, [(253, 64), (5,)], mesh) for _ in range(2))
    stepped(used)
    shardkeep.save({"own": shardkeep.PerRank(used)}, "own")
    shardkeep.load({"own": shardkeep.PerRank(fresh)}, "own")
    assert held(fresh) == held(used)
    assert stepped(fresh) == stepped(used)


def test_fresh_low_bit_optimizer_resumes_in_per_rank():
    resume_in_per_rank(None)


def low_bit_moments(mesh):
    resume_in_per_rank(mesh)
    pair = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("copies", "cut"))["cut"]
    for kind in (Adam8bit, Adam4bit):
        # The last rank's share of 253 rows is too small to be quantized.
        for shape, dim in [((256, 64), 0), ((253, 64), 0), ((64, 256), 1)]:
            used, fresh = (low_bit(kind, [shape], mesh, dim) for _ in range(2))
            stepped(used)
            shardkeep.save(used, "moments", overwrite=True)
            shardkeep.load(fresh, "moments")
            assert held(fresh) == held(used)
            halves = low_bit(kind, [shape], pair, dim)
            if shape == (256, 64):
                expected = stepped(low_bit(kind, [shape], pair, dim))
                shardkeep.load(halves, "moments")
                assert held(halves) == expected
            else:
                with pytest.raises(shardkeep.InvalidArgumentError, match="same layout"):
                    shardkeep.load(halves, "moments")
            assert stepped(fresh) == stepped(used)


def scaled_shards(rank, mesh):
    def cut(codes, scale):
        local = Scaled(codes, scale, 1.0)
        return DTensor.from_local(local, mesh, [Shard(0)], shape=(7, 3), stride=(3, 1))

    codes, scale = torch.arange(21.0).view(7, 3), torch.arange(7.0)
    rows = [codes.chunk(4)[rank], scale.chunk(4)[rank]]
    used = {"by_row": cut(*rows), "by_shard": cut(rows[0], torch.tensor(rank))}
    blank = [torch.zeros_like(each) for each in (*rows, rows[0], torch.tensor(0))]
    fresh = {"by_row": cut(*blank[:2]), "by_shard": cut(*blank[2:])}
    shardkeep.save(used, "scaled")
    shardkeep.load(fresh, "scaled")
    assert list(map(contents, fresh.values())) == list(map(contents, used.values()))
    whole = Scaled(torch.zeros(7, 3), torch.zeros(7), 1.0)
    shardkeep.load({"by_row": whole}, "scaled")
    assert contents(whole) == contents(Scaled(codes, scale, 1.0))
    with pytest.raises(shardkeep.InvalidArgumentError, match="same layout"):
        shardkeep.load({"by_shard": Scaled(codes, torch.tensor(0), 1.0)}, "scaled")


def float8_shards(mesh):
    torch.manual_seed(1)
    used, fresh = float8_model(), fully_shard(float8_model(), mesh=mesh)
    weight = used[0].weight._tensor.clone()
    shardkeep.save(fully_shard(used, mesh=mesh), "float8")
    shardkeep.load(fresh, "float8")
    assert contents(fresh[0].weight) == contents(used[0].weight)
    assert torch.equal(shardkeep.load("float8")["0.weight"], weight)


def inside_dtensors(rank):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    low_bit_moments(mesh)
    scaled_shards(rank, mesh)
    float8_shards(mesh)


def test_subclasses_inside_dtensors():
    on_ranks(4, inside_dtensors)
