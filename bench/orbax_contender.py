"""Runs Orbax over both ranks, on JAX arrays that share their memory with a State's shards."""

import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import torch.distributed as dist
from absl import flags
from torch.utils.dlpack import from_dlpack

from contenders import Contender
from states import RANKS, State


def connect() -> None:
    """Starts JAX's coordinator on loopback, which gives Orbax the barriers that it needs.

    All ranks must call this together.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = [f"127.0.0.1:{probe.getsockname()[1]}"]
    dist.broadcast_object_list(address)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", None)
    jax.distributed.initialize(
        address[0], RANKS, dist.get_rank(), coordinator_bind_address=address[0]
    )
    flags.FLAGS.mark_as_parsed()
    flags.FLAGS.experimental_orbax_use_distributed_barrier = True


class Orbax(Contender):
    name = "Orbax"

    def __init__(self) -> None:
        self._checkpointer = ocp.StandardCheckpointer()
        self._path = Path(self.name, "checkpoint").absolute()
        self._arrays: dict[str, Any] = {}

    def prepare(self, state: State) -> None:
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("ranks",))
        self._arrays = {}
        for kind, tensors in state.nested.items():
            for name, tensor in tensors.items():
                placement: Any = tensor.placements[0]
                cut = jax.sharding.PartitionSpec(*[None] * placement.dim, "ranks")
                local = jax.dlpack.from_dlpack(state.shards[f"{kind}.{name}"])
                self._arrays[f"{kind}.{name}"] = jax.make_array_from_single_device_arrays(
                    tuple(tensor.shape), jax.sharding.NamedSharding(mesh, cut), [local]
                )

    def start(self, state: State) -> Callable[[], object]:
        """Starts an asynchronous save. It copies nothing, since JAX's arrays never change."""
        self._checkpointer.save(self._path, self._arrays)
        return lambda: self._checkpointer.wait_until_finished()

    def save(self, state: State) -> None:
        self.start(state)()

    def load(self, state: State) -> Callable[[], object]:
        """Restores new arrays, as a JAX program would. The result copies them into `state`."""
        loaded = self._checkpointer.restore(self._path, self._arrays)
        return lambda: [
            target.copy_(from_dlpack(loaded.pop(name).addressable_data(0)))
            for name, target in state.shards.items()
        ]
