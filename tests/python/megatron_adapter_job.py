"""Saves on four Megatron-Core ranks at tp=2,pp=2 and loads at tp=1, in the working directory.

What was in memory is recorded by Megatron's own writer.
"""

import sys
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject

import megatron_job as job
import shardkeep.megatron

METADATA = {"chained_optim_avoid_prefix": True, "distrib_optim_sharding_type": "fully_reshardable"}


def sharded_state(models, optimizer, **options):
    state = job.sharded_models(models)
    state["optimizer"] = optimizer.sharded_state_dict(state, metadata=dict(METADATA), **options)
    return state


def own_object(value):
    rank = torch.distributed.get_rank()
    return {"own": ShardedObject("own", value and {"rank": rank}, (job.RANKS,), (rank,))}


def save(task, models, optimizer, directory):
    def state():
        return sharded_state(models, optimizer) | job.common_state(task) | own_object(True)

    handle = shardkeep.megatron.async_save(state(), directory / "ours", content_metadata=METADATA)
    job.save_sharded(state(), directory / "theirs", dict(METADATA))
    job.save_sharded(job.live_state(task, models, optimizer), directory / "live")
    report = handle.wait()
    assert report.bytes_written == sum(p.stat().st_size for p in (directory / "ours").iterdir())
    part = shardkeep.megatron.save(state(), directory / "part", exclude=["optimizer*", "args"])
    assert 0 < part.bytes < report.bytes
    assert "args" not in shardkeep.megatron.load_common(directory / "part")


def load(task, models, optimizer, directory):
    for source in ["ours", "theirs"]:
        job.forget(models, optimizer)
        assert shardkeep.megatron.load_common(directory / source)["content_metadata"] == METADATA
        wanted = sharded_state(models, optimizer, is_loading=True) | own_object(None)
        wanted["kept"] = LocalNonpersistentObject("here")
        state = shardkeep.megatron.load(wanted, directory / source)
        assert state["own"] == {"rank": torch.distributed.get_rank()}
        assert (state["kept"], state["args"].params_dtype) == ("here", torch.bfloat16)
        models[0].load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        job.save_sharded(job.live_state(task, models, optimizer), directory / f"live-from-{source}")


def load_padded(task, models, directory):
    state = shardkeep.megatron.load(job.sharded_models(models), directory / "ours")
    models[0].load_state_dict(state["model"])
    shardkeep.megatron.save(job.sharded_models(models), directory / str(task.vocabulary))


def run(task, directory):
    parallel_state.initialize_model_parallel(task.tp, task.pp)
    models, optimizer = job.build(task)
    job.pretend_to_train(models, optimizer)
    if task.save:
        save(task, models, optimizer, directory / task.name)
    elif task.load:
        load(task, models, optimizer, directory / task.name)
    else:
        load_padded(task, models, directory / task.name)
    parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    tasks = []
    for model in [{"name": "llama"}, {"name": "gpt2", "gpt2": True}]:
        tasks += [model | {"tp": 2, "pp": 2, "save": ["all"]}, model | {"load": "all"}]
    tasks += [{"name": "llama", "tp": 2, "vocabulary": rows} for rows in (128, 40)]
    sys.exit(job.main(Path.cwd(), tasks, run))
