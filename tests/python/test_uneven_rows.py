"""Tests FSDP2 over tensor parallelism, where neither cuts the rows evenly."""

import functools

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardkeep
from jobs import on_ranks
from states import exact


def shares(model):
    return exact([each.detach().to_local() for each in model.parameters()])


@functools.cache
def mesh_of(sizes):
    return init_device_mesh("cpu", sizes, mesh_dim_names=("dp", "tp"))


def fsdp2_over_uneven_rows():
    for sizes in [(3, 2), (2, 3)]:
        mesh = mesh_of(sizes)
        tables = [torch.arange(1.0, 1 + 2 * rows).view(rows, 2) for rows in range(3, 20)]

        def build(values, mesh=mesh):
            cut = [distribute_tensor(v, mesh["tp"], [Shard(0)], src_data_rank=None) for v in values]
            model = nn.Identity()
            model.tables = nn.ParameterList(cut)
            return fully_shard(model, mesh=mesh["dp"])

        used, fresh = build(tables), build(map(torch.zeros_like, tables))
        shardkeep.save(used, "rows", overwrite=True)
        assert exact(sorted(shardkeep.load("rows").values(), key=len)) == exact(tables)
        shardkeep.load(fresh, "rows")
        assert shares(fresh) == shares(used)


def strided_by_hand():
    """Checks that the shares are those of distribute_tensor, also in a DTensor made from them."""
    tables = [torch.arange(1.0, 1 + 2 * rows).view(rows, 2) for rows in range(1, 20)]
    for sizes in [(3, 2), (2, 3)]:
        layout = mesh_of(sizes), [_StridedShard(0, split_factor=sizes[1]), Shard(0)]
        cut = [distribute_tensor(table, *layout, src_data_rank=None) for table in tables]
        expected = exact([each.to_local() for each in cut])
        wrapped = [
            DTensor.from_local(each.to_local().clone(), *layout, shape=each.shape, stride=(2, 1))
            for each in cut
        ]
        shardkeep.save([cut, wrapped], "strided", overwrite=True)
        assert exact(shardkeep.load("strided")) == exact([tables, tables])
        for each in cut + wrapped:
            each.to_local().zero_()
        shardkeep.load([cut, wrapped], "strided")
        assert exact([each.to_local() for each in cut]) == expected
        assert exact([each.to_local() for each in wrapped]) == expected


def uneven_rows(rank):
    fsdp2_over_uneven_rows()
    strided_by_hand()


def test_uneven_strided_shards():
    on_ranks(6, uneven_rows)
