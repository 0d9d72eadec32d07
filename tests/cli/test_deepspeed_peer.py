"""We read what the real DeepSpeed writes, and it resumes from what we write."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from checkpoints import inspected_hashes
from harness import need_module, refused, report, shardkeep, unavailable

pytestmark = pytest.mark.peer

UNIVERSAL = ["--to", "deepspeed-universal"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Runs deepspeed_job.py with the options given as keywords. Paths are relative to the test."""
    if importlib.util.find_spec("deepspeed") is None:
        unavailable("the Python package deepspeed is not installed")
    log = tmp_path_factory.mktemp("deepspeed") / "log"
    paths = {"load", "save", "record", "record_before", "universal", "fp32"}

    def run(**options):
        arguments = []
        for name, value in options.items():
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            arguments += [
                f"--{name.replace('_', '-')}",
                str(Path.cwd() / text) if name in paths else text,
            ]
        print(json.dumps(arguments), file=server.stdin, flush=True)
        assert server.stdout.readline() == "0\n", log.read_text()[-6000:]

    command = [sys.executable, Path(__file__).with_name("deepspeed_job.py"), "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **pipes) as server:
        yield run


def assert_holds(path, live):
    assert inspected_hashes(path) == inspected_hashes(live)


def masters_of(path):
    prefix = "optimizer.master."
    found = inspected_hashes(path).items()
    return {name.removeprefix(prefix): value for name, value in found if name.startswith(prefix)}


@pytest.mark.parametrize(
    "options",
    [
        {"stage": 0, "ranks": 1, "dtype": "fp32"},
        {"stage": 0, "ranks": 2},
        {"stage": 1, "ranks": 11, "zero": {"elastic_checkpoint": True}},
        {"stage": 1, "ranks": 3, "config": {"data_types": {"grad_accum_dtype": "fp32"}}},
        {"stage": 2, "ranks": 2, "optimizer": "sgd", "dtype": "fp32"},
    ],
    ids=["plain", "wrapped", "elastic", "bf16-optimizer", "sgd"],
)
def test_we_read_the_live_state(job, options):
    job(save="run", record="live.safetensors", **options)
    assert_holds("run", "live.safetensors")
    assert shardkeep("verify", "run").stderr == ""


@pytest.mark.parametrize(
    ("stage", "zero"), [(2, {"parameter_alignment": True}), (3, {"sub_group_size": 200})]
)
def test_we_agree_with_deepspeeds_own_converters(job, stage, zero):
    outputs = {"record": "live.safetensors", "fp32": "fp32.safetensors", "universal": "theirs/step"}
    job(save="run", stage=stage, ranks=3, zero=zero, **outputs)
    assert_holds("run", "live.safetensors")
    masters = masters_of("run")
    assert len(masters) == 14
    assert masters.items() <= inspected_hashes("fp32.safetensors").items()
    assert report("inspect", "theirs")["format"] == "deepspeed-universal"
    shardkeep("diff", "run", "theirs")
    shardkeep("verify", "theirs")


# With PyTorch's optimizers, stage 3 miscounts the steps of several groups after any universal load.
@pytest.mark.parametrize(("saved", "loaded", "groups"), [(3, 1, 2), (2, 3, 1)])
def test_deepspeed_continues_on_other_ranks_and_stages(job, saved, loaded, groups):
    same = {"dtype": "fp32", "groups": groups}
    job(stage=saved, ranks=2, save="run", record="saved.safetensors", **same)
    job(stage=saved, ranks=2, steps=4, record="unbroken.safetensors", **same)
    shardkeep("convert", "run", "universal", *UNIVERSAL)
    records = {"record_before": "loaded.safetensors", "record": "resumed.safetensors"}
    job(stage=loaded, ranks=3, load="universal", **records, **same)
    assert_holds("loaded.safetensors", "saved.safetensors")
    # Averaging equal gradients over three ranks rounds, and over two does not.
    shardkeep("diff", "unbroken.safetensors", "resumed.safetensors", "--atol", "1e-5")


def test_deepspeed_takes_back_its_loss_scaler_and_fp16_weights(job):
    job(dtype="fp16", save="run")
    shardkeep("convert", "run", "universal", *UNIVERSAL)
    job(dtype="fp16", ranks=1, load="universal", steps=0, save="again")
    shardkeep("diff", "run", "again", "--exclude", "ds_config")


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_starts_from_weights_alone_in_any_groups(job, stage):
    job(ranks=1, record="live.safetensors")
    bare = ["--include", "model.*", "--rename", "model.="]
    shardkeep("convert", "live.safetensors", "weights.safetensors", *bare)
    shardkeep("convert", "weights.safetensors", "universal", *UNIVERSAL)
    job(stage=stage, load="universal", record_before="loaded.safetensors", steps=1)
    shardkeep("diff", "live.safetensors", "loaded.safetensors", "--include", "model.*")


def test_verify_finds_a_rank_of_another_run_at_the_same_step(job):
    job(save="run")
    job(save="other", config={"gradient_clipping": 1e-9})
    name = "global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copyfile(f"other/{name}", f"run/{name}")
    assert "different saves or runs" in shardkeep("inspect", "run").stderr
    assert "is not the rounding of" in shardkeep("verify", "run", status=1).stdout
    refused("convert", "run", "out", *UNIVERSAL, saying=["rank_1", "different runs"])
    weights = ["out.safetensors", "--exclude", "optimizer.*"]
    refused("convert", "run", *weights, "--master-weights", saying=["different runs"])
    shardkeep("convert", "run", *weights)


@pytest.mark.parametrize("end", [0, -1])
def test_masters_do_not_replace_one_small_weight_that_was_changed_without_them(job, torch, end):
    job(save="run")
    path = "run/global_step2/mp_rank_00_model_states.pt"
    states = torch.load(path, weights_only=False)
    name = min(states["param_shapes"][0], key=lambda name: states["module"][name].numel())
    states["module"][name].view(-1)[end] += 1
    torch.save(states, path)
    options = ["--exclude", "optimizer.*", "--master-weights"]
    refused("convert", "run", "out.safetensors", *options, saying=[name, "do not round"])


def trained(torch, *widths, groups=lambda model: model.parameters()):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:]))
    optimizer = torch.optim.AdamW(groups(model))
    model(torch.ones(widths[0])).sum().backward()
    optimizer.step()
    return model, optimizer


def read(path, *options):
    shardkeep("convert", path, "read.safetensors", "--overwrite", *options)
    return need_module("safetensors.torch").load_file("read.safetensors")


@pytest.mark.parametrize(
    "groups",
    [
        lambda model: model.parameters(),
        lambda model: [
            {"params": [each.bias for each in model]},
            {"params": [each.weight for each in model]},
        ],
        lambda model: reversed(list(model.named_parameters())),
    ],
    ids=["in-order", "two-groups", "named"],
)
def test_pytorchs_numbered_state_gets_its_names(torch, groups):
    model, optimizer = trained(torch, *[3] * 13, groups=groups)
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "train.pt")
    shardkeep("convert", "train.pt", "universal", *UNIVERSAL)
    found = read("universal")
    for name, parameter in model.named_parameters():
        assert torch.equal(found[f"optimizer.master.{name}"], parameter)
        assert torch.equal(
            found[f"optimizer.exp_avg.{name}"], optimizer.state[parameter]["exp_avg"]
        )
    assert report("inspect", "universal")["objects"]["optimizer.step"] == 1


@pytest.mark.parametrize("is_one_group", [True, False])
def test_step_counts_that_differ_are_not_made_one(torch, is_one_group):
    def groups(model):
        named = list(model.named_parameters())
        return named if is_one_group else [{"params": [each]} for each in named]

    model, optimizer = trained(torch, 2, 3, groups=groups)
    optimizer.state[model[0].bias]["step"] += 4
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "train.pt")
    command = ["convert", "train.pt", "universal", *UNIVERSAL]
    if is_one_group:
        refused(*command, saying=["from 1 to 5 steps", "--exclude"])
        return
    shardkeep(*command)
    steps = report("inspect", "universal")["objects"]["optimizer.step"]
    assert "5" in json.dumps(steps)
    (path,) = Path("universal").glob("*/zero/optimizer_state.pt")
    assert torch.load(path, weights_only=False)["optimizer_state_dict"]["state"] == {0: {}}


def test_numbered_state_that_fits_two_ways_is_not_guessed(torch):
    model, optimizer = trained(torch, 3, 3, 3, groups=lambda model: model[1].parameters())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "train.pt")
    refused("convert", "train.pt", "universal", *UNIVERSAL, saying=["only numbers"])
    save_model_file(torch, module=model.state_dict(), optimizer=optimizer.state_dict())
    assert "keeps the numbers" in shardkeep("inspect", "tag").stderr
    assert "optimizer.state.0.exp_avg" in inspected_hashes("tag")


def save_model_file(torch, rank=0, **entries):
    Path("tag").mkdir(exist_ok=True)
    torch.save({"global_steps": 1} | entries, f"tag/mp_rank_{rank:02}_model_states.pt")


def test_fused_wrappers_flat_groups_are_named_by_their_values(torch):
    """FP16_Optimizer needs a GPU's FusedAdam, so this lays out its state dict by hand."""
    torch.manual_seed(0)
    masters = {name: torch.randn(3, 3) for name in ["a", "frozen", "b", "c"]}
    flats = [torch.cat([masters[name].flatten() for name in group]) for group in ["ac", "b"]]
    state = {i: {"step": 1, "exp_avg": 2 * flat} for i, flat in enumerate(flats)}
    base = {"state": state, "param_groups": [{"params": [0]}, {"params": [1]}]}
    wrapper = {"optimizer_state_dict": base, "fp32_groups_flat": flats, "cur_scale": 8}
    module = {name: value.half() for name, value in masters.items()}
    save_model_file(torch, module=module, optimizer=wrapper)
    found = read("tag")
    assert len(found) == 4 + 2 * 3
    for name in "abc":
        assert torch.equal(found[f"optimizer.master.{name}"], masters[name])
        assert torch.equal(found[f"optimizer.exp_avg.{name}"], 2 * masters[name])


def test_model_parallel_slices_stay_apart(torch):
    for rank in range(2):
        save_model_file(torch, rank, module={"w": torch.full([2], rank)}, mp_world_size=2)
    assert "model-parallel" in shardkeep("inspect", "tag").stderr
    found = {name: value.tolist() for name, value in read("tag").items()}
    assert found == {"mp_rank_00.model.w": [0, 0], "mp_rank_01.model.w": [1, 1]}
    refused("convert", "tag", "universal", *UNIVERSAL, saying=["model-parallel"])
    Path("config.json").write_text('{"model_type": "toy"}')
    as_hf = ["--to", "hf", "--config", "config.json"]
    refused("convert", "tag", "hf", *as_hf, "--include", "mp_rank_00.*", saying=["model-parallel"])
    Path("tag/mp_rank_01_model_states.pt").unlink()
    refused("inspect", "tag", saying=["mp_rank_01_model_states.pt", "missing"])


def test_parameter_name_cannot_lead_out_of_a_universal_checkpoint(torch):
    save_model_file(torch, module={}, param_shapes=[{"../../outside": torch.Size([1])}])
    for folder, name in [("tag/zero", "optimizer_state.pt"), ("outside", "fp32.pt")]:
        Path(folder).mkdir()
        torch.save({"param": torch.ones(1)}, f"{folder}/{name}")
    refused("inspect", "tag", saying=["cannot be a folder's name"])


def test_clients_tensors_survive_a_universal_checkpoint(torch):
    client = {"callbacks": {"best": {"score": torch.tensor(0.5), "path": "a.ckpt"}}}
    model, optimizer = trained(torch, 2, 3)
    save_model_file(
        torch,
        module=model.state_dict(),
        optimizer=optimizer.state_dict(),
        skipped_steps=0,
        **client,
    )
    shardkeep("convert", "tag", "universal", *UNIVERSAL)
    shardkeep("diff", "tag", "universal", "--exclude", "optimizer.master.*")
    written = torch.load("universal/global_step1/mp_rank_00_model_states.pt", weights_only=True)
    assert written["callbacks"] == client["callbacks"]


def test_universal_checkpoint_of_a_model_parallel_run_gives_its_whole_parameters(torch):
    for rank, name in enumerate("ab"):
        module = {name: torch.ones(1).bfloat16(), "buffer": torch.ones(1)}
        shapes = [{name: torch.Size([1])}]
        save_model_file(torch, rank, module=module, param_shapes=shapes, mp_world_size=2)
        Path(f"tag/zero/{name}").mkdir(parents=True)
        torch.save({"param": torch.tensor([1.0, rank]), "cat_dim": 0}, f"tag/zero/{name}/fp32.pt")
    torch.save({}, "tag/zero/optimizer_state.pt")
    assert "left out 'model.buffer'" in shardkeep("inspect", "tag").stderr
    refused("convert", "tag", "out.safetensors", saying=["model.buffer", "--exclude"])
    given_up = ["--exclude", "model.buffer", "--exclude", "optimizer.param_groups"]
    found = {name: value.tolist() for name, value in read("tag", *given_up).items()}
    assert (found["model.a"], found["model.b"], len(found)) == ([1, 0], [1, 1], 4)
    shutil.rmtree("tag/zero/b")
    refused("inspect", "tag", saying=["zero/b/fp32.pt", "missing"])
