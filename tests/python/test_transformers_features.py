"""What worked under transformers' Trainer works with the adapter too."""

import json
import os
import pickle
import signal
import sys
import threading
import time

import pytest
import torch
from safetensors.torch import load_file

import shardkeep
from harness import HANG_SECONDS, ROOT, need_module
from hugging_face import Samples, digest, language_model, launch, transformers, with_lora
from jobs import on_ranks
from states import flip_payload_bit
from trainer_jobs import make_trainer, train


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def same_weights(first, second):
    a, b = load_file(first), load_file(second)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


class WorseAfterStepFour(transformers.Trainer):
    def evaluate(self, *args, **kwargs):
        return super().evaluate(*args, **kwargs) | {"eval_score": abs(self.state.global_step - 4)}


def keep_the_best(rank, folder):
    found = []
    for name, enable in (("own", False), ("ours", True)):
        trainer = make_trainer(
            folder / name,
            enable=enable,
            trainer_class=WorseAfterStepFour,
            eval_dataset=Samples(4),
            eval_strategy="steps",
            eval_steps=2,
            max_steps=8,
            save_total_limit=2,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            greater_is_better=False,
        )
        trainer.train()
        trainer.save_model(folder / name / "final")
        found.append((digest(trainer.model), trainer.state.best_model_checkpoint))
    return found


def test_rotation_best_model_and_saved_models_are_those_of_trainer(tmp_path):
    own, ours = tmp_path / "own", tmp_path / "ours"
    for (theirs, _), (mine, best) in on_ranks(2, keep_the_best, tmp_path):
        assert (mine, best) == (theirs, str(ours / "checkpoint-4"))
    assert sorted(os.listdir(ours)) == sorted(os.listdir(own))
    assert checkpoints(ours) == ["checkpoint-4", "checkpoint-8"]
    for name in ("checkpoint-4", "checkpoint-8", "final"):
        assert same_weights(own / name / "model.safetensors", ours / name / "model.safetensors")
        assert (own / name / "config.json").read_text() == (ours / name / "config.json").read_text()
    state = json.loads((ours / "checkpoint-4/trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(ours / "checkpoint-4")
    assert shardkeep.verify(ours / "checkpoint-8")

    shardkeep.convert(ours / "checkpoint-4", tmp_path / "half", to="hf", dtype="bfloat16")
    assert sorted(os.listdir(tmp_path / "half")) == sorted(
        set(os.listdir(own / "final")) - {"training_args.bin"}
    )


def mixture_of_experts():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=96, num_hidden_layers=1, num_key_value_heads=2, num_local_experts=2, **sizes
    )
    return transformers.MixtralForCausalLM(config)


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.norm = torch.nn.Embedding(96, 4), torch.nn.BatchNorm1d(6)

    def forward(self, input_ids, labels):
        return {"loss": self.norm(self.embedding(input_ids)).sin().mean()}


class SavesItsOwnWay(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {k: v.half() for k, v in self.model.state_dict().items()})


def save_both_ways(rank, folder):
    cases = {
        "experts": lambda: {"model": mixture_of_experts()},
        "plain": lambda: {"model": Plain()},
        "subclass": lambda: {"model": Plain(), "trainer_class": SavesItsOwnWay},
        "only": lambda: {"save_only_model": True},
    }
    for name, options in cases.items():
        for side, enable in (("own", False), ("ours", True)):
            make_trainer(folder / side / name, enable=enable, max_steps=2, **options()).train()
    return list(cases)


def test_checkpoint_has_the_weights_that_trainer_would_write(tmp_path):
    for name in on_ranks(1, save_both_ways, tmp_path)[0]:
        own, ours = (tmp_path / side / name / "checkpoint-2" for side in ("own", "ours"))
        assert same_weights(own / "model.safetensors", ours / "model.safetensors"), name
    assert sorted(os.listdir(ours)) == sorted(os.listdir(own))


class ReadsEachSave(transformers.TrainerCallback):
    def __init__(self):
        self.found = []

    def on_save(self, args, state, control, model, **_):
        path = f"{args.output_dir}/checkpoint-{state.global_step}"
        self.found.append(digest(type(model).from_pretrained(path)) == digest(model))


class AddsAFile(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        path = f"{self.args.output_dir}/checkpoint-{self.state.global_step}"
        torch.save(sorted(os.listdir(path)), f"{path}/listing.pt")


class StopsTheWriter(transformers.TrainerCallback):
    """A callback that notes whether the step after a save can run before that checkpoint is in
    place.
    """

    def __init__(self):
        self.may_publish, self.listing = threading.Event(), None

    def audit(self, event, arguments):
        if event == "os.rename" and "_shardkeep" in arguments[0]:
            self.may_publish.wait(HANG_SECONDS)

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            self.listing = os.listdir(args.output_dir)
            self.may_publish.set()


def read_and_write_checkpoints(rank, folder):
    reader, stopper = ReadsEachSave(), StopsTheWriter()
    make_trainer(folder / "callback", callbacks=[reader], max_steps=5).train()
    make_trainer(folder / "subclass", trainer_class=AddsAFile, max_steps=3).train()
    sys.addaudithook(stopper.audit)
    make_trainer(folder / "plain", callbacks=[stopper], max_steps=4).train()
    return reader.found, stopper.listing


def test_training_goes_on_during_a_save_unless_its_own_code_may_read_it(tmp_path):
    ((found, listing),) = on_ranks(1, read_and_write_checkpoints, tmp_path)
    assert found == [True] * 3
    seen = torch.load(tmp_path / "subclass/checkpoint-2/listing.pt")
    assert {"manifest", "model.safetensors", "trainer_state.json"} <= set(seen)
    assert listing == ["_shardkeep"]
    assert sorted(os.listdir(tmp_path / "plain")) == ["checkpoint-2", "checkpoint-4"]


class ChangesAFrozenWeight(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 3:
            model.base_model.model.transformer.ln_f.weight.data[0] += 1


def train_adapters(rank, folder):
    whole = train(folder, "ddp+lora", max_steps=6, callbacks=[ChangesAFrozenWeight()])
    quiet = {"max_steps": 6, "save_strategy": "no"}
    resumed = train(folder, "ddp+lora", resume=f"{folder}/checkpoint-4", **quiet)
    with pytest.raises(shardkeep.InvalidArgumentError, match=r"another base model.*wte\.weight"):
        train(folder, "ddp+lora", resume=True, model=language_model(seed=1), **quiet)
    peft = need_module("peft")
    alone = peft.PeftModel.from_pretrained(language_model(), folder / "checkpoint-2")
    trainer = make_trainer(folder, "ddp+lora", max_steps=2, save_strategy="no")
    trainer._load_from_checkpoint(f"{folder}/checkpoint-2")
    return whole.states[6] == resumed.states[6], digest(alone) == digest(trainer.model)


def test_peft_saves_what_is_trained_and_checks_the_rest(tmp_path):
    assert on_ranks(2, train_adapters, tmp_path / "run") == [(True, True)] * 2
    weights = {
        step: {n for n in shardkeep.open(tmp_path / f"run/checkpoint-{step}") if n[:6] == "model."}
        for step in (2, 4)
    }
    assert weights[2]
    assert all(".lora_" in name for name in weights[2])
    assert weights[4] - weights[2] == {"model.base_model.model.transformer.ln_f.weight"}

    shardkeep.save(with_lora(language_model()), tmp_path / "base")
    base = shardkeep.open(tmp_path / "base")
    recorded = shardkeep.open(tmp_path / "run/checkpoint-2")["frozen"]
    assert len(recorded) == 17
    assert all(base[name].digest == int(text, 16) for name, text in recorded)


def fine_tune(rank, folder):
    launch(rank)
    trl, datasets = need_module("trl"), need_module("datasets")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(ROOT / "examples/models/gpt2/tokenizer.json"), eos_token="a"
    )
    data = datasets.Dataset.from_dict({"input_ids": Samples(12).tokens.tolist()})
    found = []
    for resume in (None, f"{folder}/checkpoint-2"):
        args = trl.SFTConfig(
            str(folder),
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=2,
            max_steps=4,
            save_steps=2,
            disable_tqdm=True,
        )
        trainer = trl.SFTTrainer(language_model(), args, None, data, processing_class=tokenizer)
        shardkeep.transformers.enable(trainer)
        trainer.train(resume_from_checkpoint=resume)
        found.append(digest(trainer.model))
    return found


def test_trl_resumes_exactly(tmp_path):
    ((whole, resumed),) = on_ranks(1, fine_tune, tmp_path)
    assert whole == resumed
    assert {"manifest", "tokenizer.json"} <= set(os.listdir(tmp_path / "checkpoint-4"))
    assert (tmp_path / "README.md").exists()


class TerminatesOneRank(transformers.TrainerCallback):
    def __init__(self, trainer):
        (callback,) = (c for c in trainer.callback_handler.callbacks if hasattr(c, "jit_manager"))
        self.manager = callback.jit_manager
        self.manager.kill_wait = 0

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == 1:
            signal.raise_signal(signal.SIGTERM)
            while not self.manager.is_checkpoint_requested:
                time.sleep(0.01)


def terminate(rank, folder):
    trainer = make_trainer(folder, enable_jit_checkpoint=True, save_steps=100)
    trainer.add_callback(TerminatesOneRank(trainer))
    trainer.train()
    stopped = trainer.state.global_step, signal.getsignal(signal.SIGTERM)
    trainer.args.save_strategy = "no"
    return *stopped, trainer.train(resume_from_checkpoint=True).global_step


def test_sigterm_on_one_rank_saves_and_stops_all_at_one_step(tmp_path):
    assert on_ranks(2, terminate, tmp_path) == [(3, signal.SIG_DFL, 12)] * 2
    assert os.listdir(tmp_path) == ["checkpoint-3"]


def go_wrong(rank, folder):
    with pytest.raises(shardkeep.InvalidArgumentError, match="No valid checkpoint"):
        train(folder, resume=True)
    trainer = make_trainer(folder, max_steps=4)
    trainer.train()
    with pytest.raises(pickle.UnpicklingError, match=r"shardkeep\.transformers\.enable"):
        train(folder, resume=True, enable=False)

    # This is what a kill between the two renames of a second save of step 4 leaves.
    (folder / "_shardkeep").mkdir()
    (folder / "checkpoint-4").rename(folder / "_shardkeep/replaced-checkpoint-4")
    assert train(folder, resume=True, max_steps=5, save_strategy="no").first_step == 4

    weight = trainer.model.transformer.wte.weight.detach().numpy().tobytes()
    flip_payload_bit(folder / "checkpoint-4", weight)
    with pytest.raises(shardkeep.CorruptError, match=r"checkpoint-4.*earlier checkpoint"):
        train(folder, resume=True)

    del transformers.Trainer._run_epoch
    with pytest.raises(shardkeep.UnsupportedError, match=r"_run_epoch.*transformers=="):
        make_trainer(folder)


def test_resume_that_cannot_be_right_is_refused(tmp_path):
    on_ranks(1, go_wrong, tmp_path / "run")
