"""Compares shardkeep.export with what transformers itself saves and loads."""

import contextlib
import copy
import json
import os
import random
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import shardkeep
from jobs import on_ranks
from shardkeep import InvalidArgumentError
from shardkeep._exporting import _local_weights, _pieces

pytestmark = pytest.mark.peer

SIZES = {
    "vocab_size": 101,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKENS = torch.arange(3, 19).view(2, 8)


def build(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def sharded(model, mesh=None):
    for layer in model.base_model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def contents(directory):
    """Returns a model's tensors as bytes, and its other files but the index."""
    found = {}
    for path in Path(directory).iterdir():
        if path.suffix == ".safetensors":
            found |= {name: raw(tensor) for name, tensor in load_file(path).items()}
        elif not path.name.endswith(".index.json"):
            found[path.name] = path.read_text()
    return found


def raw(tensor):
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), data


def assert_saved_like(directory, model):
    """Asserts that `directory` holds what save_pretrained writes for the whole `model`."""
    if dist.is_initialized() and dist.get_rank() != 0:
        return
    # Under torch.distributed, save_pretrained asks only whether this is rank 0.
    model.save_pretrained(f"{directory}.expected")
    got, expected = contents(directory), contents(f"{directory}.expected")
    assert sorted(got) == sorted(expected)
    assert [name for name in got if got[name] != expected[name]] == []


def assert_same_logits(directory, model, **options):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        directory, output_loading_info=True, **options
    )
    assert not any(report.values())
    with torch.no_grad():
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def refused(saying, *args, kind=InvalidArgumentError, **options):
    with pytest.raises(kind, match=saying):
        shardkeep.export(*args, "refused", **options)
    assert not os.path.exists("refused")


def stage(model, layers):
    """Cuts a pipeline stage out of the model, as torchtitan does."""
    model = copy.deepcopy(model)
    every = model.model.layers
    model.model.layers = torch.nn.ModuleDict({str(i): every[i] for i in layers})
    if 0 not in layers:
        model.model.embed_tokens = None
    if len(every) - 1 not in layers:
        model.model.norm = model.lm_head = None
    return model


def export_fsdp2():
    for kind, settings in {
        "llama": {"tie_word_embeddings": True},
        # Two experts leave two ranks' shards empty. Mixtral's files have a tensor for each expert.
        "mixtral": {"num_local_experts": 2},
        "gpt_neox": {},  # Its files name the head differently, by a rule for the class's name.
    }.items():
        whole = build(kind, **settings)
        model = sharded(copy.deepcopy(whole))
        model(TOKENS)  # A forward pass leaves the root's parameters gathered.
        before = model.config.to_json_string(), torch.get_rng_state().tolist()
        shardkeep.export(model, kind, max_shard_size="20KB")
        assert (model.config.to_json_string(), torch.get_rng_state().tolist()) == before
        assert_saved_like(kind, whole)


def export_stages(rank):
    whole = build(tie_word_embeddings=True, num_hidden_layers=5)
    mine = [[0], [1, 2], [3], [4]][rank]
    shardkeep.export([stage(whole, [layer]) for layer in mine], "stages")
    assert_saved_like("stages", whole)
    # No rule file describes this architecture, so only its class knows what is missing.
    other = stage(build("granite", num_hidden_layers=4), [rank])
    other.model.norm = None
    refused("GraniteForCausalLM, 1 weight is missing: 'model.norm.weight'", other)


def export_replicas(rank):
    whole = build(tie_word_embeddings=True)
    model = copy.deepcopy(whole)
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    wrapped = torch.compile(DistributedDataParallel(model), backend="eager")
    shardkeep.export(wrapped, "wrapped", dtype=torch.bfloat16)
    assert_saved_like("wrapped", copy.deepcopy(whole).bfloat16())

    model.model.norm.weight.data[5] += rank == 2
    refused(r"'model.norm.weight' differs .* ranks 0, 1 and 3 and rank 2.*take_first=", wrapped)
    shardkeep.export(wrapped, "first", take_first="*.norm.weight")
    assert_saved_like("first", whole)

    norm = DistributedDataParallel(torch.nn.BatchNorm1d(4))
    norm(torch.randn(8, 4) + rank)
    shardkeep.export(norm, "norm.safetensors", to="safetensors")
    if rank == 0:
        assert torch.equal(load_file("norm.safetensors")["running_mean"], norm.module.running_mean)

    shardkeep.export(whole if rank == 1 else copy.deepcopy(whole).to("meta"), "from_one")
    assert_saved_like("from_one", whole)


def cut_at_random(seed, mesh):
    """Returns tensors that span blocks and rounds, and their shards on any dimension."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shapes = [(), (0, 3), (1,), (3, 700_001), (1201, 1031), (5, 301, 407), (70, 1_100_000)]
    dtypes = [torch.bfloat16, torch.float32, torch.float64, torch.uint8]
    whole, cut = {}, {}
    for number, shape in enumerate(shapes):
        is_huge = shape == shapes[-1]
        dtype = torch.bfloat16 if is_huge else rng.choice(dtypes)
        tensor = whole[f"t{number}"] = torch.randint(0, 255, shape, dtype=torch.uint8).to(dtype)
        choices = [Replicate(), *map(Shard, range(len(shape)))]
        placements = [Shard(1)] * 2 if is_huge else [rng.choice(choices) for _ in range(2)]
        cut[f"t{number}"] = distribute_tensor(tensor, mesh, placements, src_data_rank=None)
    return whole, cut


def export_two_dimensions(mesh):
    whole = build()
    shardkeep.export(sharded(copy.deepcopy(whole), mesh), "hsdp")
    assert_saved_like("hsdp", whole)

    # Sharding the embedding and the head separately unties them, and training then makes them
    # differ.
    whole = build(tie_word_embeddings=True)
    whole.lm_head.weight = torch.nn.Parameter(whole.lm_head.weight.detach() * 2)
    model = copy.deepcopy(whole)
    for layer in model.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
        parallelize_module(layer.mlp, mesh["tp"], plan | {"down_proj": RowwiseParallel()})
    shardkeep.export(sharded(model, mesh["dp"]), "two_d")
    whole.config.tie_word_embeddings = False
    assert_saved_like("two_d", whole)

    # The members of a smaller group export by themselves.
    shardkeep.export(build(), f"pair{dist.get_rank() // 2}", process_group=mesh["tp"].get_group())
    assert_saved_like("pair0", build())


def export_any_cuts(rank, mesh):
    whole, cut = cut_at_random(1, mesh)
    shardkeep.export(cut, "cut.safetensors", to="safetensors")
    if rank == 0:
        assert_file_holds("cut.safetensors", whole)
    del whole["t6"], cut["t6"]
    shardkeep.export(cut, "cast.safetensors", to="safetensors", dtype="bf16")
    if rank == 0:
        cast = {name: t.bfloat16() if t.is_floating_point() else t for name, t in whole.items()}
        assert_file_holds("cast.safetensors", cast)


def assert_file_holds(path, tensors):
    got = load_file(path)
    assert sorted(got) == sorted(tensors)
    for name, tensor in tensors.items():
        assert got[name].dtype == tensor.dtype, name
        assert torch.equal(got[name], tensor), name


REMOTE_CODE = """
import torch, transformers

class OwnConfig(transformers.PreTrainedConfig):
    model_type = "own"

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = torch.nn.ModuleList([torch.nn.Linear(3, 5)])
        self.post_init()

OwnConfig.register_for_auto_class()
OwnModel.register_for_auto_class("AutoModel")
"""


def export_remote_code():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(os.getcwd())
        import own_model
    torch.manual_seed(0)
    whole = own_model.OwnModel(own_model.OwnConfig())
    shardkeep.export(fully_shard(copy.deepcopy(whole)), "own")
    assert_saved_like("own", whole)


def export_in_every_layout(rank):
    """Runs all layouts in one job, since each rank takes seconds to import transformers."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    export_fsdp2()
    export_stages(rank)
    export_replicas(rank)
    export_two_dimensions(mesh)
    export_any_cuts(rank, mesh)
    export_remote_code()


def test_every_layout_gives_what_save_pretrained_writes():
    Path("own_model.py").write_text(REMOTE_CODE)
    on_ranks(4, export_in_every_layout)
    assert_same_logits("llama", build(tie_word_embeddings=True))
    assert_same_logits("mixtral", build("mixtral", num_local_experts=2))
    assert shardkeep.verify("mixtral")
    config = json.loads(Path("own/config.json").read_text())
    assert config["auto_map"]["AutoModel"] == "own_model.OwnModel"


def test_no_export_takes_the_place_of_a_training_state_or_is_advised_to():
    model, run = build(), shardkeep.Run("run")
    run.save(1, {"model": model, "step": 1})
    shardkeep.save({"model": model, "step": 1}, "out/checkpoint-1")
    Path("out/checkpoint-1/trainer_state.json").write_text("{}")
    os.symlink(run.path(1), "best")
    shardkeep.export(model, "exports/step-00000001")
    shardkeep.export(model, "exports/step-00000002")
    before = sorted(Path().rglob("*"))

    taken = ["run", run.path(1), "out/checkpoint-1"]
    for path in [*taken, run.path(2), "best/hf", "out/checkpoint-1/hf"]:
        for overwrite in False, True:
            with pytest.raises(shardkeep.AlreadyExistsError, match="outside") as error:
                shardkeep.export(model, path, overwrite=overwrite)
            assert "overwrite" not in str(error.value)
    with pytest.raises(shardkeep.AlreadyExistsError, match="outside"):
        shardkeep.export(model, f"{run.path(1)}/model.safetensors", to="safetensors")
    for path in taken:
        for to in "hf", "dcp", "shardkeep":
            with pytest.raises(shardkeep.AlreadyExistsError, match="outside") as error:
                shardkeep.convert("exports/step-00000001", path, to=to)
            assert "overwrite" not in str(error.value)
    assert sorted(Path().rglob("*")) == before


def once_files_are_created(patch, act):
    """Makes this rank call `act` on the staged files, as it reads the parts that it must send."""
    fetch = _local_weights.LocalWeights.fetch

    def act_and_fetch(*args):
        for path in Path().glob(".shardkeep-stage-*/*.safetensors"):
            with contextlib.suppress(FileNotFoundError):  # Several threads fetch at once.
                act(path)
        return fetch(*args)

    # The engine then asks for each part, as it does for a tensor on a GPU.
    patch.setattr(_local_weights._arrays, "export", lambda *_: None)
    patch.setattr(_local_weights.LocalWeights, "fetch", act_and_fetch)


def fail_in_turn(rank):
    mesh = init_device_mesh("cpu", (2,))
    whole = load_file("base/model.safetensors")
    model = {name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in whole.items()}
    shardkeep.export(model, "model", config="base")
    before = contents("model")
    with pytest.raises(shardkeep.AlreadyExistsError, match="overwrite=True"):
        shardkeep.export(model, "model", config="base")
    refused("half a float", model, config="base", dtype="bf16" if rank == 0 else "half a float")
    saver = transformers.GenerationConfig() if rank == 1 else None
    refused("on rank 0 too", model, config="base/config.json", tokenizer=saver)
    refused("different plans", model, config="base", dtype=["bf16", "f16"][rank])

    # Rank 1 finds no file where rank 0 has created one, as on a disk of its own host.
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:
            once_files_are_created(patch, Path.unlink)
        refused(
            "storage that all ranks share", model, config="base", kind=shardkeep.IoError, timeout=10
        )

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    with pytest.raises(shardkeep.NoSpaceError, match="rank 1: "):
        shardkeep.export(model, "model", config="base", overwrite=True, dtype="bf16")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert contents("model") == before
    assert not list(Path().glob(".shardkeep-stage-*"))

    if rank == 1:
        once_files_are_created(pytest.MonkeyPatch(), lambda _: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(shardkeep.RankTimeoutError):
        shardkeep.export(model, "model", config="base", overwrite=True, dtype="bf16")
    assert contents("model") == before
    assert not list(Path().glob(".shardkeep-stage-*"))


def test_a_rank_that_fails_or_is_killed_leaves_the_old_model():
    build(hidden_size=256, vocab_size=4000).save_pretrained("base")
    on_ranks(2, fail_in_turn, statuses=[0, -signal.SIGKILL])


def test_what_is_not_the_whole_model_is_refused():
    model = build("granite")
    refused("missing: 'lm_head.weight'.*allow_incomplete=True", model, exclude="lm_head.*")
    shardkeep.export(model, "part", include="model.layers.0.*", allow_incomplete=True)
    assert len(load_file("part/model.safetensors")) == 9
    refused("meta device", copy.deepcopy(model).to("meta"))
    refused("shardkeep.save", model, to="dcp", kind=shardkeep.UnsupportedError)
    refused("model alone", {"model": model})
    refused("Give config=", torch.nn.Linear(2, 2))
    refused("two stages", [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)], to="safetensors")

    model.value_head = torch.nn.Linear(32, 1)
    refused("no place for .*value_head.*exclude=", model)
    shardkeep.export(model, "trimmed", exclude="value_head.*")
    assert_saved_like("trimmed", build("granite"))

    # A library that cuts weights into plain tensors leaves no trace but their shapes.
    model = build("granite")
    model.model.layers[0].mlp.up_proj = torch.nn.Linear(32, 20, bias=False)
    refused(r"up_proj.weight' is F32 \[20, 32\]", model)

    model = build()
    model.lm_head.weight.data[0, 0] = 1e6
    refused("too large for F16", model, dtype="f16")


def test_a_loaded_model_keeps_the_spelling_of_its_files():
    build("mixtral", num_local_experts=3).save_pretrained("base")
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    shardkeep.export(model, "model", dtype="bf16", keep_dtype="*.0.mlp.experts.down_proj")
    tensors = load_file("model/model.safetensors")
    assert tensors.keys() == load_file("base/model.safetensors").keys()
    assert [name for name, tensor in tensors.items() if tensor.dtype == torch.float32] == [
        f"model.layers.0.block_sparse_moe.experts.{number}.w2.weight" for number in range(3)
    ]


def test_a_subclass_that_is_made_of_other_tensors_is_refused():
    from torch.testing._internal.two_tensor import TwoTensor

    state = {"w": TwoTensor(torch.ones(2), torch.ones(2))}
    refused("'w': a TwoTensor", state, to="safetensors", kind=shardkeep.UnsupportedError)


def test_an_adapter_is_refused_until_it_is_merged():
    import peft

    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(build(), settings)
    refused("merge_and_unload", model)
    refused("merge_and_unload", model.get_base_model())
    merged = model.merge_and_unload()
    shardkeep.export(merged, "merged")
    assert_same_logits("merged", merged)


def test_configurations_tokenizers_and_other_files():
    import tokenizers

    model = build(tie_word_embeddings=True)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    shardkeep.export(model, "base", tokenizer=tokenizer)
    assert transformers.AutoTokenizer.from_pretrained("base").encode("b") == [1]

    # The directory gives its tokenizer, but not its older settings.
    model.generation_config.eos_token_id = 7
    shardkeep.export(model, "tuned", config="base", dtype="bf16", keep_dtype="lm_head.*")
    assert transformers.AutoTokenizer.from_pretrained("tuned").encode("b") == [1]
    assert transformers.GenerationConfig.from_pretrained("tuned").eos_token_id == 7
    dtypes = {name: t.dtype for name, t in load_file("tuned/model.safetensors").items()}
    assert dtypes.pop("model.embed_tokens.weight") == torch.float32
    assert set(dtypes.values()) == {torch.bfloat16}

    holder = torch.nn.ModuleDict({"net": model})
    for number, config in enumerate(["base", Path("base/config.json"), model.config]):
        shardkeep.export(holder, f"held{number}", config=config)
        assert_same_logits(f"held{number}", model)

    Path("base/notes.txt").write_text("mine")
    shardkeep.export(model, "base", overwrite=True, max_shard_size="20KB")
    assert Path("base/notes.txt").read_text() == "mine"
    assert not Path("base/model.safetensors").exists()
    assert transformers.AutoTokenizer.from_pretrained("base").encode("b") == [1]
    assert_same_logits("base", model)


@pytest.mark.parametrize("seed", range(4))
def test_every_conversion_of_transformers_works_on_pieces(seed):
    from transformers import core_model_loading as loading

    from shardkeep._exporting._weight_conversion import converted_for_files

    def converter(source, target, *operations):
        return loading.WeightConverter(source, target, list(operations))

    rope = loading.PermuteForRope(permute_layer_names=["q_proj"])
    model = build()
    model._weight_conversions = [
        converter("qkv", ["q_proj", "k_proj"], loading.Chunk(0), rope),
        converter("w13", ["gate", "up"], loading.Interleave(1), loading.Chunk(1)),
        converter("turned", "straight", loading.Transpose(1, 2)),
        converter("conv", "linear", loading.Conv3dToLinear(2, (1, 3, 2))),
        converter(
            ["experts.*.a", "experts.*.b"],
            "experts.ab",
            loading.MergeModulelist(0),
            loading.Concatenate(1),
        ),
    ]
    shapes = {"q_proj": (24, 5), "k_proj": (8, 5), "gate": (3, 4, 5), "up": (3, 4, 5)}
    shapes |= {"straight": (2, 3, 4), "linear": (5, 12), "experts.ab": (3, 8, 5)}
    torch.manual_seed(seed)
    rng = random.Random(seed)
    whole = {f"m.{name}": torch.randn(shape) for name, shape in shapes.items()}
    weights = {}
    for name, tensor in whole.items():
        weight = _pieces.Weight(tuple(tensor.shape), "F32", [], frozenset([name]))
        weight.pieces.append(_pieces.Piece((0,) * tensor.ndim, tensor))
        for dim, extent in enumerate(tensor.shape):
            cut = rng.randrange(extent)
            halves = [
                _pieces.narrowed(weight, dim, *span) for span in [(0, cut), (cut, extent - cut)]
            ]
            weight = _pieces.joined(halves, dim)
        weights[name] = weight

    expected = loading.revert_weight_conversion(model, whole)
    got = converted_for_files(model, weights)
    assert sorted(got) == sorted(expected)
    assert not got.keys() & whole.keys()
    storages = {tensor.untyped_storage().data_ptr() for tensor in whole.values()}
    for name, weight in got.items():
        total = torch.zeros(weight.shape)
        for offset, array in weight.pieces:
            total[tuple(map(slice, offset, np.add(offset, array.shape)))] += array
            assert array.untyped_storage().data_ptr() in storages
        assert torch.equal(total, expected[name]), name


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=[
                pytest.mark.gpu,
                pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
            ],
        ),
    ],
)
def test_memory_that_is_out_of_reach_is_fetched_in_small_parts(device, monkeypatch):
    torch.manual_seed(0)
    values = {"a": torch.randn(1500, 1100).T, "b": torch.randn(()), "c": torch.randn(7).bfloat16()}
    if device == "cpu":  # A lazily negated tensor takes the same path as one on a device.
        given = {name: torch._neg_view(-tensor) for name, tensor in values.items()}
    else:
        given = {name: torch.zeros_like(tensor, device=device) for name, tensor in values.items()}
        sources = {name: tensor.to(device) for name, tensor in values.items()}
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            for name, tensor in given.items():
                tensor.copy_(sources[name])
    sizes, fetch = [], shardkeep._exporting._local_weights.LocalWeights.fetch

    def counted(*args):
        sizes.append((part := fetch(*args)).nbytes)
        return part

    monkeypatch.setattr(shardkeep._exporting._local_weights.LocalWeights, "fetch", counted)
    shardkeep.export(given, "plain.safetensors", to="safetensors")
    assert_file_holds("plain.safetensors", values)
    shardkeep.export(given, "cast.safetensors", to="safetensors", dtype="bf16")
    assert_file_holds("cast.safetensors", {name: t.bfloat16() for name, t in values.items()})
    assert 0 < max(sizes) <= 1 << 20


LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2}
LARGE |= {"vocab_size": 120_001}  # Each of the two largest weights has 469 MiB.


def status_mib(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def export_large(rank):
    with torch.device("meta"):
        model = sharded(build(**LARGE), init_device_mesh("cpu", (3,)))
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    torch.manual_seed(rank)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.to_local().uniform_(-0.05, 0.05)
        Path("/proc/self/clear_refs").write_text("5")
        before = status_mib("VmRSS")
        report = shardkeep.export(model, "large")
        added = status_mib("VmHWM") - before
        return report.tensor_bytes, added, model(TOKENS).logits.numpy()


@pytest.mark.large
@pytest.mark.slow
def test_a_large_model_adds_little_memory_to_any_rank():
    sizes, added, logits = zip(*on_ranks(3, export_large), strict=True)
    assert min(sizes) >= 10**9
    assert max(added) <= 256, added
    loaded = transformers.AutoModelForCausalLM.from_pretrained("large")
    with torch.no_grad():
        assert np.array_equal(loaded(TOKENS).logits.numpy(), logits[0])
