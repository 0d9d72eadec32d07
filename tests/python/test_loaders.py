"""A data loader goes on where it was, with the same random numbers, and on the same ranks only."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DistributedSampler
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardkeep
from jobs import on_ranks
from shardkeep.dcp import StorageReader, StorageWriter
from states import exact

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital", "ignore:torch.distributed is")


class Pipeline:
    """A wrapper whose state_dict() has the loader's state inside a list and a dict."""

    def __init__(self, loader):
        self.sources = {"train": loader}

    def state_dict(self):
        return {"sources": [{"at": self.sources["train"].state_dict()}], "name": "web"}

    def load_state_dict(self, state):
        self.sources["train"].load_state_dict(state["sources"][0]["at"])


class Forwarder:
    def __init__(self, loader):
        self.state_dict = lambda: loader.state_dict()
        self.load_state_dict = lambda state: loader.load_state_dict(state)


FORMS = {"object": lambda loader: loader, "nested": Pipeline, "forwarded": Forwarder}


def batches_and_noise(loader):
    while True:
        for batch in loader:
            yield batch, torch.rand(2)


def take(stream, count):
    return exact(list(itertools.islice(stream, count)))


def resumes_exactly(form, generator, taken, **options):
    def build(seed):
        torch.manual_seed(seed)
        own = torch.Generator().manual_seed(seed) if generator else None
        loader = StatefulDataLoader(range(9), 3, shuffle=True, generator=own, **options)
        state = {"data": FORMS[form](loader), "rng": shardkeep.Rng()}
        return batches_and_noise(loader), state | ({"own": own} if generator == "saved" else {})

    stream, state = build(0)
    take(stream, taken)
    shardkeep.save(state, "saved", overwrite=True)
    expected = take(stream, 7)
    stream, state = build(1)
    shardkeep.load(state, "saved")
    assert take(stream, 7) == expected, taken


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("generator", [None, "unsaved", "saved"])
def test_resume_draws_no_extra_seed(form, generator):
    for taken in range(5):
        resumes_exactly(form, generator, taken)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize("generator", [None, "unsaved"])
def test_resume_with_a_worker_draws_no_extra_seed(generator):
    resumes_exactly("nested", generator, 2, num_workers=1)


def test_resume_between_epochs_draws_one_seed():
    def build():
        return {"loader": StatefulDataLoader(range(4), 2, shuffle=True), "rng": shardkeep.Rng()}

    used, fresh = build(), build()
    list(used["loader"])
    shardkeep.save(used, "saved")
    expected = take(batches_and_noise(used["loader"]), 3)
    shardkeep.load(fresh, "saved")
    assert take(batches_and_noise(fresh["loader"]), 3) == expected


def sharded(rank=0, size=1):
    return StatefulDataLoader(range(24), 2, sampler=DistributedSampler(range(24), size, rank))


def test_epoch_may_be_set_after_the_load():
    used, fresh = sharded(), sharded()
    used.sampler.set_epoch(3)
    next(batches := iter(used))
    shardkeep.save({"loader": used}, "saved")
    shardkeep.load({"loader": fresh}, "saved")
    fresh.sampler.set_epoch(3)
    assert exact(list(fresh)) == exact(list(batches))


WRITERS = {
    "ours": shardkeep.save,
    "dict": lambda state, path: shardkeep.save({"data": state["data"].state_dict()}, path),
    "dcp": lambda state, path: dcp.save(state, checkpoint_id=path),
    "adapter": lambda state, path: dcp.save(state, storage_writer=StorageWriter(path)),
}


def save_in_each_way(rank, size):
    for (form, wrap), (writer, save) in itertools.product(FORMS.items(), WRITERS.items()):
        used, fresh = sharded(rank, size), sharded(rank, size)
        next(batches := iter(used))
        save({"data": wrap(used)}, f"{size}-{form}-{writer}")
        shardkeep.load({"data": wrap(fresh)}, f"{size}-{form}-{writer}")
        assert exact(list(fresh)) == exact(list(batches)), (form, writer)


def refuse_each(saved_on):
    for (form, wrap), writer in itertools.product(FORMS.items(), WRITERS):
        path = f"{saved_on}-{form}-{writer}"
        for value in [wrap(sharded()), wrap(sharded()).state_dict(), None]:
            with pytest.raises(shardkeep.InvalidArgumentError, match=f"by {saved_on} rank"):
                shardkeep.load({"data": value}, path)
        if form == "object" and writer in ("dcp", "adapter"):
            with pytest.raises(dcp.CheckpointException, match=f"by {saved_on} rank"):
                dcp.load({"data": sharded()}, storage_reader=StorageReader(path))
        fresh = sharded()
        home = "data.sources.0.at" if form == "nested" else "data"
        shardkeep.load({"data": wrap(fresh)}, path, exclude=f"{home}.*")
        assert exact(list(fresh)) == exact(list(sharded()))


def node_loader():
    return nodes.Loader(nodes.IterableWrapper(range(5)))


def on_two(rank):
    next(iter(used := node_loader()))
    shardkeep.save({"data": Pipeline(used)}, "nodes")
    shardkeep.load({"data": Pipeline(fresh := node_loader())}, "nodes")
    assert list(fresh) == [1, 2, 3, 4]
    save_in_each_way(rank, 2)
    refuse_each(1)


def test_position_belongs_to_its_number_of_ranks_wherever_it_is():
    save_in_each_way(0, 1)
    on_ranks(2, on_two)
    refuse_each(2)
    with pytest.raises(shardkeep.InvalidArgumentError, match="by 2 ranks"):
        shardkeep.load({"data": Pipeline(node_loader())}, "nodes")
    assert shardkeep.load("1-object-dict")["data"].keys() == sharded().state_dict().keys()
