"""FSDP2 over tensor parallelism, where neither cuts the rows evenly."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep
from jobs import on_ranks
from states import exact


def shares(model):
    return exact([each.detach().to_local() for each in model.parameters()])


def fsdp2_over_uneven_rows(rank):
    for sizes in [(3, 2), (2, 3)]:
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("dp", "tp"))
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


def test_fsdp2_over_uneven_tensor_parallelism():
    on_ranks(6, fsdp2_over_uneven_rows)
