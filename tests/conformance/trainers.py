"""Trainers of transformers, TRL and sentence-transformers: ``python -m tests.conformance.trainers NAME [plain] [K=V]``.

A launch writes what it ends with to ``result.pt``. Its points of trouble count within the attempt, from 1:
``backward:N``, ``fetch:N``, ``step:N``, ``evaluation:N`` and ``epoch_end:N``.
"""

import ast
import multiprocessing
import random
import sys
from collections import Counter
from functools import partial

import datasets
import peft
import tokenizers
import torch
import transformers
import trl
from transformers import DataCollatorForLanguageModeling, EarlyStoppingCallback, Trainer, TrainingArguments

import expmgr
from tests.helpers.trouble import reached

IS_OLD = transformers.__version__.startswith("4.")
WORDS = ["[PAD]", "[MASK]", "[EOS]", "[UNK]", *"abcdefghijklmnopqrstuvwxyz"]
ARGUMENTS = {
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "report_to": "none",
    "per_device_train_batch_size": 4,
    "num_train_epochs": 3,
    "learning_rate": 1e-2,
    "warmup_steps": 2,
    "logging_steps": 2,
    "save_steps": 3,
    "dataloader_pin_memory": False,
}
BY_STEPS, BY_EPOCHS = {"eval_strategy": "steps", "eval_steps": 3}, {"eval_strategy": "epoch"}
BY_LENGTH = {"group_by_length": True} if IS_OLD else {"train_sampling_strategy": "group_by_length"}
WORKERS = {"dataloader_num_workers": 2}
PERSISTENT = WORKERS | {"dataloader_persistent_workers": True}

_seen = Counter()


def count(point):
    _seen[point] += 1
    reached(point, _seen[point])


class Points(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        count("step")

    def on_prediction_step(self, *_, **__):
        count("evaluation")

    def on_epoch_end(self, *_, **__):
        count("epoch_end")


def texts(number, seed=0):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS[4:], k=chance.randint(3, 9))) for _ in range(number)]


def tokenizer():
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]", "eos_token": "[EOS]", "unk_token": "[UNK]"}
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, model_input_names=names, **special)


def rows(number=14, seed=0):
    return datasets.Dataset.from_dict(dict(tokenizer()(texts(number, seed))))


def gpt(dropout=0.1):
    sizes = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}
    sizes |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=2))


def bert(kind=transformers.BertForMaskedLM):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return kind(transformers.BertConfig(vocab_size=len(WORDS), **sizes))


def lora():
    return peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)


class Collator(DataCollatorForLanguageModeling):
    def __call__(self, features):
        count("fetch")
        return super().__call__(features)


class Shuffled(torch.utils.data.IterableDataset):
    """Draws from the generator that dropout uses, and starts each epoch at another row."""

    def __init__(self, number):
        self.rows, self.passes = rows(number).to_list(), 0

    def __iter__(self):
        self.passes, buffer = self.passes + 1, []
        for row in self.rows[self.passes :] + self.rows[: self.passes]:
            buffer.append(row)
            if len(buffer) > 5:
                yield buffer.pop(torch.randint(len(buffer), ()).item())
        yield from buffer


class OwnLoader(Trainer):
    """Has a loader that accelerate has not prepared, and a state of its own."""

    batches_seen = 0

    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 4, shuffle=True, collate_fn=self.data_collator)

    def compute_loss(self, model, inputs, **options):
        self.batches_seen += model.training
        inputs["labels"][:, 0] = -100
        loss = super().compute_loss(model, inputs, **options)
        return loss * (1 + self.batches_seen / 10) if model.training else loss


class ReplacesLabels(Trainer):
    def training_step(self, model, inputs, *arguments):
        inputs["labels"] = torch.where(inputs["labels"] == 5, -100, inputs["labels"])
        return super().training_step(model, inputs, *arguments)


def quantized():
    """Like a layer of bitsandbytes, its base saves scales that ``load_state_dict`` does not take."""
    model = gpt()
    scales = torch.ones(1)
    layer = model.transformer.h[0].mlp.c_fc
    layer.register_state_dict_post_hook(lambda _, state, prefix, __: state.update({f"{prefix}weight.absmax": scales}))
    return peft.get_peft_model(model, lora())


class UnfreezesAndCuts(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        if state.global_step in (0, 3):
            model.transformer.wpe.requires_grad_(state.global_step == 3)

    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop |= state.global_step == 3


class Anneals(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **_):
        train_dataloader.collate_fn.mlm_probability = 0.9 - state.global_step / 20


def plain(model=gpt, data=rows, kind=Trainer, callbacks=(), collator=None, **arguments):
    words = tokenizer()
    return kind(
        model(),
        TrainingArguments(**ARGUMENTS | arguments),
        Collator(words, **collator or {"mlm": False}),
        data(),
        rows(10, seed=1),
        processing_class=words,
        callbacks=[each() for each in callbacks],
    )


def sft(**arguments):
    train, test = (datasets.Dataset.from_dict({"text": texts(14, seed)}) for seed in (0, 1))
    config = trl.SFTConfig(**ARGUMENTS | BY_STEPS | arguments)
    return trl.SFTTrainer(gpt(), config, None, train, test, tokenizer(), peft_config=lora())


def dpo(**arguments):
    pairs = {name: [f"{text} " for text in texts(14, n)] for n, name in enumerate(["prompt", "chosen", "rejected"])}
    config = trl.DPOConfig(**ARGUMENTS | arguments)
    return trl.DPOTrainer(gpt(), gpt(), config, None, datasets.Dataset.from_dict(pairs), None, tokenizer())


def grpo(**arguments):
    sizes = {"num_generations": 2, "max_completion_length": 4, "steps_per_generation": 2, "max_steps": 10}
    config, prompts = trl.GRPOConfig(**ARGUMENTS | sizes | arguments), datasets.Dataset.from_dict({"prompt": texts(14)})
    return trl.GRPOTrainer(gpt(), vowels, config, prompts, processing_class=tokenizer())


def vowels(completions, **_):
    return [float(sum(letter in "aeiou" for letter in text)) for text in completions]


def embedder(loss, **arguments):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    bert(transformers.BertModel).save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    model = st.SentenceTransformer("encoder", device="cpu")
    columns = {"anchor": texts(14), "positive": texts(14, 1)}
    if loss == "softmax":
        columns["label"], objective = [n % 3 for n in range(14)], losses.SoftmaxLoss(model, 16, 3)
    else:
        objective = losses.MultipleNegativesRankingLoss(model)
    data, config = datasets.Dataset.from_dict(columns), st.SentenceTransformerTrainingArguments(**ARGUMENTS | arguments)
    return st.SentenceTransformerTrainer(model, config, data, data, objective)


def stream():
    return rows().to_iterable_dataset(num_shards=2).shuffle(seed=3, buffer_size=6)


masked = partial(plain, bert, collator={"mlm_probability": 0.5})
patient = partial(EarlyStoppingCallback, 2)
BEST = {"load_best_model_at_end": True, "learning_rate": 0.1, "save_total_limit": 1}
CASES = {
    "plain": plain,
    "accumulation with a short last window": partial(plain, data=partial(rows, 26), gradient_accumulation_steps=3),
    "evaluation by steps": partial(plain, **BY_STEPS, eval_on_start=True, include_num_input_tokens_seen=True),
    "evaluation by epochs": partial(plain, **BY_EPOCHS, logging_strategy="epoch", save_strategy="epoch"),
    "one step in each epoch": partial(plain, **BY_STEPS | {"eval_steps": 1}, gradient_accumulation_steps=4),
    "early stopping": partial(plain, callbacks=[patient], **BEST | BY_STEPS, num_train_epochs=9),
    "the best model": partial(plain, **BEST | BY_STEPS | {"eval_steps": 1, "save_steps": 2}),
    "a plateau": partial(plain, **BY_STEPS, lr_scheduler_type="reduce_lr_on_plateau", metric_for_best_model="loss"),
    "bf16": partial(plain, bf16=True, neftune_noise_alpha=5),
    "grouped by length": partial(plain, **BY_LENGTH | BY_STEPS, gradient_accumulation_steps=2),
    "masking": partial(masked, **BY_STEPS),
    "masking with a seed": partial(plain, bert, collator={"mlm_probability": 0.5, "seed": 5}, **BY_STEPS),
    "masking that a callback anneals": partial(masked, callbacks=[Anneals]),
    "masking in workers": partial(masked, **WORKERS),
    "persistent workers": partial(plain, **PERSISTENT | BY_LENGTH | BY_STEPS),
    "masking in persistent workers": partial(masked, **PERSISTENT),
    "a streaming dataset": partial(plain, data=stream, max_steps=8, gradient_accumulation_steps=3, **BY_EPOCHS),
    "a stream that shares dropout's generator": partial(plain, data=partial(Shuffled, 18), max_steps=12),
    "a subclass": partial(plain, kind=OwnLoader, callbacks=[UnfreezesAndCuts]),
    "peft": partial(plain, quantized, kind=ReplacesLabels, **BEST | BY_STEPS),
    "SFTTrainer": sft,
    "DPOTrainer": dpo,
    "DPOTrainer with a moving reference": partial(dpo, sync_ref_model=True, ref_model_sync_steps=3),
    "GRPOTrainer": grpo,
    "sentence-transformers": partial(embedder, "ranking", batch_sampler="no_duplicates", **BY_STEPS),
    "sentence-transformers with a trained loss": partial(embedder, "softmax"),
}
_PADDED = {"accelerator_config": {"dispatch_batches": True}, "per_device_train_batch_size": 2}
ON_TWO_RANKS = {
    "two ranks": partial(masked, partial(rows, 42), **BEST | BY_STEPS | BY_LENGTH, gradient_accumulation_steps=2),
    "two ranks on a stream": partial(plain, data=lambda: stream().map(_cut), max_steps=8, **_PADDED),
    "two ranks of SFTTrainer": partial(sft, per_device_train_batch_size=2),
}
# 7 batches on each of two ranks, of which accelerate fills the last two.
RESIZED = {"without dropout": partial(plain, partial(gpt, 0.0), partial(rows, 50), gradient_accumulation_steps=2)}


def _cut(row):
    return {name: values[:3] for name, values in row.items()}


def main(name, *words):
    arguments = {key: ast.literal_eval(value) for key, _, value in (word.partition("=") for word in words) if value}
    options = {key: arguments.pop(key) for key in ["resume_from_checkpoint"] if key in arguments}
    multiprocessing.current_process().name = "MainProcess"  # by which a seeded collator tells a worker
    transformers.set_seed(7)
    if "plain" not in words:  # in the foreground, so that a kill finds the same checkpoint every time
        manager = expmgr.ExperimentManager("trainer", checkpoint={"background": False}, mlflow={"enabled": False})
    trainer = (CASES | ON_TWO_RANKS | RESIZED)[name](**arguments)
    trainer.add_callback(Points())
    trained = [weights for weights in trainer.model.parameters() if weights.requires_grad]
    trained[0].register_hook(lambda _: count("backward"))
    result = trainer.train(**options) if "plain" in words else manager.fit(trainer, **options)
    trainer.save_model("saved")
    timeless = [
        {k: v for k, v in logs.items() if not k.endswith(("time", "_second"))} for logs in trainer.state.log_history
    ]
    ending = {"weights": trainer.model.state_dict(), "history": timeless, "step": result.global_step}
    ending |= {"loss": result.training_loss, "best": trainer.state.best_metric, "next draw": torch.rand(1)}
    if trainer.is_world_process_zero():
        torch.save(ending, "result.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
