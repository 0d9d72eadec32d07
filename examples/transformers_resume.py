"""Trains a small GPT-2 with transformers' Trainer, and resumes on any number of ranks.

torchrun --nproc-per-node 2 examples/transformers_resume.py run --steps 20
torchrun --nproc-per-node 3 examples/transformers_resume.py run --steps 40
"""

import argparse
import os
from typing import Any

import torch
import transformers

import shardkeep

library: Any = transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=20)
    arguments = parser.parse_args()

    library.set_seed(0)
    config = library.GPT2Config(vocab_size=101, n_positions=16, n_embd=32, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    sequences = (torch.arange(500)[:, None] + 7 * torch.arange(16)) % config.vocab_size
    settings = library.TrainingArguments(
        arguments.directory,
        max_steps=arguments.steps,
        learning_rate=0.01,
        logging_steps=10,
        save_steps=10,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = library.Trainer(
        library.GPT2LMHeadModel(config),
        settings,
        train_dataset=[{"input_ids": each, "labels": each} for each in sequences],
    )

    shardkeep.transformers.enable(trainer)

    os.makedirs(arguments.directory, exist_ok=True)
    last = library.trainer_utils.get_last_checkpoint(arguments.directory)
    if last and trainer.is_world_process_zero():
        print(f"resuming from {last}")
    trainer.train(resume_from_checkpoint=last)
    trainer.save_model(os.path.join(arguments.directory, "model"))
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
