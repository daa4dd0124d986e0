"""Fine-tunes distilgpt2 with LoRA to spell words backwards. Send it SIGTERM, and run the same command again."""

import random
import string

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import expmgr

MODEL, RANK = "distilbert/distilgpt2", 8


def spellings(number: int, seed: int) -> Dataset:
    chance = random.Random(seed)
    words = [chance.choices(string.ascii_lowercase, k=4) for _ in range(number)]
    prompts = [f"Backwards, {' '.join(word)} is" for word in words]
    return Dataset.from_dict({"prompt": prompts, "completion": [f" {' '.join(reversed(word))}" for word in words]})


manager = expmgr.ExperimentManager("spelling", identity={"model": MODEL, "rank": RANK})  # first, since it seeds
arguments = SFTConfig(
    output_dir="adapter",
    max_steps=40,
    per_device_train_batch_size=4,
    learning_rate=2e-3,
    bf16=False,
    gradient_checkpointing=False,
    logging_steps=5,
    eval_strategy="steps",
    eval_steps=20,
    save_steps=20,
    load_best_model_at_end=True,
    report_to="none",
)
adapters = LoraConfig(r=RANK, task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
trainer = SFTTrainer(
    MODEL, arguments, train_dataset=spellings(1000, 0), eval_dataset=spellings(16, 1), peft_config=adapters
)
result = manager.fit(trainer)  # in place of trainer.train()
trainer.save_model()
print(f"Trained for {result.global_step} steps, with a mean loss of {result.training_loss:.4f}.")
