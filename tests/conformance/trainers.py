"""Trainers of transformers, TRL and sentence-transformers: ``python -m tests.conformance.trainers NAME [plain] [K=V]``.

A launch writes what it ends with to ``result.pt``. Its points of trouble count within the attempt, from 1:
``backward:N``, ``fetch:N``, ``step:N``, ``evaluation:N``, ``epoch_end:N``, ``on_save:N``
and, with ``Hooked``, ``folder:N``.
"""

import ast
import multiprocessing
import os
import random
import shutil
import sys
from collections import Counter
from concurrent.futures import Future
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import accelerate
import datasets
import huggingface_hub
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers import DataCollatorForLanguageModeling, EarlyStoppingCallback, Trainer, TrainingArguments

import expmgr
from tests.conformance.stopped import use_the_libraries_that_are_apart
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


@cache
def _seen():
    """As a global, this would be state of the training, and a resume would put it back."""
    return Counter()


def count(point):
    _seen()[point] += 1
    reached(point, _seen()[point])


class Points(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        count("step")

    def on_prediction_step(self, *_, **__):
        count("evaluation")

    def on_epoch_end(self, *_, **__):
        count("epoch_end")

    def on_save(self, *_, **__):
        count("on_save")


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


class Counted(torch.utils.data.IterableDataset):
    """Has a whole state, draws from the generator that dropout uses, and logs each row that it reads to a file."""

    def __init__(self, number):
        self.rows, self.at, self.passes = [_cut(row) for row in rows(number)], 0, 0

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = self.rows[worker.id :: worker.num_workers] if worker else self.rows
        while self.at < len(own):
            row, self.at = own[(self.at + self.passes) % len(own)], self.at + 1
            with open("read.txt", "a") as file:
                file.write(".")
            yield row | {"input_ids": [*row["input_ids"][:2], torch.randint(4, len(WORDS), ()).item()]}
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": np.array([self.passes])}

    def load_state_dict(self, state):
        self.at, self.passes = state["at"], int(state["passes"][0])


class Hooked(Trainer):
    """Adds to its folders at each point at which a subclass can."""

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        count("folder")
        torch.save(self.model.lm_head.state_dict(), f"{output_dir}/head.pt")

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        Path(output_dir, f"rank-{self.args.process_index}.txt").write_text(type(self).__name__)

    def _save_checkpoint(self, model, trial):
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        super()._save_checkpoint(model, trial)
        if self.args.should_save:
            (folder / "best.txt").write_text(str(self.state.best_model_checkpoint))

    def _load_best_model(self):
        super()._load_best_model()
        if self.args.should_save:
            shutil.copy(f"{self.state.best_model_checkpoint}/head.pt", self.args.output_dir)


class AddsToFolders(transformers.TrainerCallback):
    def on_save(self, args, state, control, **_):
        drawn = torch.rand(1).item()
        if args.should_save:
            os.mkdir(samples := f"{args.output_dir}/checkpoint-{state.global_step}/samples")
            Path(samples, "drawn.txt").write_text(str(drawn))


class Server:
    """Stands in for vLLM. It is another process's, so it starts from the base model and no checkpoint has its state."""

    def __init__(self, model):
        self._file = f"server-{os.getpid()}.pt"
        self.sync_weights = lambda: torch.save(model.lm_head.weight.detach(), self._file)
        self.sync_weights()

    def generate(self, prompts, **_):
        words = torch.load(self._file)[4:, :4].mul(1e4).long().remainder(26).add(4).tolist()
        completions = [words[(sum(prompt) + n) % 26] for n, prompt in enumerate(prompts)]
        return prompts, completions, [[[0.0]] * 4] * len(prompts), None, None


class OncePerStep(Trainer):
    """Guards in the same way a block that acts outside the process, and one that must not run twice in a step."""

    published_at = counted_at = -1

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.steps_seen, self.publish = [], partial(self._write, f"server-{os.getpid()}.pt")
        self.publish(self.model)

    def _write(self, file, model):
        torch.save(model.lm_head.weight.detach(), file)

    def refresh(self, model):
        step = self.state.global_step
        if step == self.published_at:
            return
        self.publish(model)
        self.published_at = step

    def compute_loss(self, model, inputs, return_outputs=False, **options):
        self.refresh(model)
        if self.counted_at < self.state.global_step:
            self.steps_seen.append(self.state.global_step)
            self.counted_at = self.state.global_step
        loss, outputs = super().compute_loss(model, inputs, True, **options)
        loss = loss * (1 + torch.load(f"server-{os.getpid()}.pt").sum().abs() + len(self.steps_seen) / 10)
        return (loss, outputs) if return_outputs else loss


def use_a_local_hub():
    """Each upload is done at once, and listed in hub.txt."""

    def upload_folder(*_, folder_path, path_in_repo="", commit_message, ignore_patterns=None, **__):
        names = [str(path.relative_to(folder_path)) for path in Path(folder_path).rglob("*") if path.is_file()]
        sent = sorted(huggingface_hub.utils.filter_repo_objects(names, ignore_patterns=ignore_patterns))
        with open("hub.txt", "a") as file:
            print(commit_message, folder_path, path_in_repo, *sent, file=file)
        (done := Future()).set_result(None)
        return done

    owner = transformers.trainer if IS_OLD else huggingface_hub.HfApi
    owner.upload_folder, owner.create_repo = upload_folder, lambda *_, **__: SimpleNamespace(repo_id="local/model")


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


class EvaluatesFirst(Trainer):
    def train(self, *arguments, **options):
        self.evaluate()
        return super().train(*arguments, **options)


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


def adapter_only(**arguments):
    trainer = plain(lambda: peft.get_peft_model(gpt(), lora()), **arguments)
    model, whole = trainer.model, trainer.model.state_dict
    model.state_dict = lambda *_, **__: peft.get_peft_model_state_dict(model, whole())
    return trainer


def resized_base():
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model.resize_token_embeddings(len(WORDS) + 2, mean_resizing=False)
    return model


def with_new_tokens(trains_them):
    gpt().save_pretrained("base")
    model = peft.get_peft_model(resized_base(), lora())
    model.get_input_embeddings().weight.requires_grad_(trains_them)
    return model


def prompted(kind, **settings):
    gpt().save_pretrained("base")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    return peft.get_peft_model(base, kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **settings))


def experts():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_local_experts": 3}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=len(WORDS), **sizes, **heads))


class UnfreezesAndCuts(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        if state.global_step in (0, 3):
            model.transformer.wpe.requires_grad_(state.global_step == 3)

    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop |= state.global_step == 3


class Anneals(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **_):
        train_dataloader.collate_fn.mlm_probability = 0.9 - state.global_step / 20


class Retunes(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2:
            args.max_grad_norm, state.eval_steps, state.max_steps = 0.01, 2, 9
        if state.global_step == 5:
            args.eval_strategy = "epoch"


class Scales(Collator):
    """Cuts each batch to a length that ``Lengthens`` raises, which persistent workers never learn of."""

    length = 3

    def __call__(self, features):
        return {name: value[:, : self.length] for name, value in super().__call__(features).items()}


class Lengthens(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control, train_dataloader, **_):
        train_dataloader.collate_fn.length += 1


def lengthened(**arguments):
    trainer = plain(callbacks=[Lengthens], **PERSISTENT | arguments)
    trainer.data_collator = Scales(tokenizer(), mlm=False)
    return trainer


def galore(optimizer, **arguments):
    use_the_libraries_that_are_apart()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), **sizes)
    arguments |= {"optim": optimizer, "optim_target_modules": ["mlp"], "optim_args": "rank=4, update_proj_gap=5"}
    return plain(partial(transformers.LlamaForCausalLM, config), **arguments)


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


def as_on_gpus():
    """Have accelerate take the path that it takes on GPUs, which alone has tensor parallelism and FSDP."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    accelerate.state.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)


def tensor_parallel(**arguments):
    """Split the model in the folder ``base`` over all ranks."""
    from transformers.distributed import DistributedConfig

    options = {}
    if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) > 1:
        as_on_gpus()
        options["distributed_config"] = DistributedConfig(tp_size=ranks)
    model = partial(transformers.AutoModelForCausalLM.from_pretrained, "base", **options)
    return plain(model, use_cpu=False, dataloader_pin_memory=False, optim="sgd", learning_rate=0.3, **arguments)


def flattened(model=gpt, version=1, **arguments):
    """Train under FSDP. Its first version has to be told that a CPU is its device."""
    as_on_gpus()
    wrap = FullyShardedDataParallel.__init__
    FullyShardedDataParallel.__init__ = lambda *args, **kwargs: wrap(
        *args, **kwargs | {"device_id": torch.device("cpu")}
    )
    config = {
        "version": version,
        "fsdp_version": version,
        "state_dict_type": "SHARDED_STATE_DICT",
        "sync_module_states": False,
    }
    options = {"use_cpu": False, "optim": "adamw_torch", "per_device_train_batch_size": 2}
    return plain(model, fsdp="full_shard auto_wrap", fsdp_config=config, **options | arguments)


def by_the_environment(**arguments):
    """Read what no source or argument shows: the dropout, one of 200 rows, and the evaluation's rows."""
    written = texts(200)
    written[101] = os.environ.get("ROW", written[101])
    data = datasets.Dataset.from_dict(dict(tokenizer()(written)))
    arguments |= BY_STEPS | {"max_steps": 4, "disable_tqdm": False}
    trainer = plain(partial(gpt, float(os.environ.get("DROPOUT", 0.1))), lambda: data, **arguments)
    trainer.eval_dataset = rows(10, seed=int(os.environ.get("EVALUATION", 1)))
    return trainer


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


def grpo_with_a_server(**arguments):
    settings = {"steps_per_generation": 1, "max_steps": 5, "vllm_importance_sampling_correction": False}
    trainer = grpo(**settings | {"eval_steps": 3, "per_device_eval_batch_size": 2} | arguments)
    trainer.eval_dataset, trainer.args.eval_strategy = trainer.train_dataset.take(1), "steps"
    server = Server(trainer.model)
    vars(trainer).update(use_vllm=True, vllm_mode="server", vllm_generation=server, _last_loaded_step=-1)
    return trainer


def vowels(completions, **_):
    return [float(sum(letter in "aeiou" for letter in text)) for text in completions]


def embedder(loss, **arguments):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses, modules

    bert(transformers.BertModel).save_pretrained("encoder")
    tokenizer().save_pretrained("encoder")
    model = st.SentenceTransformer("encoder", device="cpu")
    if loss == "dense":
        model.append(modules.Dense(16, 4))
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
hooked = partial(plain, kind=Hooked, callbacks=[AddsToFolders])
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
    "settings that a callback changes": partial(plain, callbacks=[Retunes], **BY_STEPS),
    "masking in workers": partial(masked, **WORKERS),
    "persistent workers": partial(plain, **PERSISTENT | BY_LENGTH | BY_STEPS),
    "masking in persistent workers": partial(masked, **PERSISTENT),
    "persistent workers that miss a change": lengthened,
    "a streaming dataset": partial(plain, data=stream, max_steps=8, gradient_accumulation_steps=3, **BY_EPOCHS),
    "a stream that shares dropout's generator": partial(plain, data=partial(Shuffled, 18), max_steps=12),
    "a subclass": partial(plain, kind=OwnLoader, callbacks=[UnfreezesAndCuts]),
    "peft": partial(plain, quantized, kind=ReplacesLabels, **BEST | BY_STEPS),
    "hooks that add to the folders": partial(hooked, **BEST | BY_STEPS | {"save_total_limit": 2}),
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
_SHARDED = {"accelerator_config": {"dispatch_batches": False}}
_counted = partial(plain, data=partial(Counted, 203), per_device_train_batch_size=2, save_strategy="no")
STATEFUL_STREAMS = {
    "in the main process": partial(_counted, gradient_accumulation_steps=2),
    "in workers": partial(_counted, **WORKERS, gradient_accumulation_steps=3),
    "dispatched to two ranks": partial(_counted),
    "sharded over two ranks": partial(_counted, **_SHARDED),
}
EXPORTED = {
    "new tokens": partial(plain, partial(with_new_tokens, True)),
    "frozen new tokens": partial(plain, partial(with_new_tokens, False)),
    "experts": partial(plain, experts),
    "a prompt": partial(plain, partial(prompted, peft.PromptTuningConfig)),
    "a prompt encoder": partial(
        plain,
        partial(prompted, peft.PromptEncoderConfig, encoder_reparameterization_type="LSTM", encoder_hidden_size=4),
    ),
    "sentence-transformers with a dense layer": partial(embedder, "dense"),
}
STOPPED_ONCE = {
    "an adapter-only state_dict": adapter_only,
    "blocks that run once in a step": partial(plain, kind=OncePerStep, **BY_STEPS, max_steps=5),
    "GRPOTrainer with a server": grpo_with_a_server,
    "a train that evaluates first": partial(plain, kind=EvaluatesFirst, **BY_STEPS, max_steps=5),
}
if not IS_OLD:  # which looks for its optional libraries as it is imported
    STOPPED_ONCE |= {name: partial(galore, name) for name in ("galore_adamw", "galore_adamw_layerwise")}
OTHERS = {
    "set by the environment": by_the_environment,
    "hooked": hooked,
    "FSDP1": flattened,
    "FSDP with an adapter": partial(flattened, lambda: peft.get_peft_model(gpt(), lora())),
    "tensor parallel": tensor_parallel,
    "a long shared stream": partial(plain, data=partial(Shuffled, 1100), per_device_train_batch_size=1),
    "an ordered streaming dataset": partial(plain, data=lambda: rows(120).to_iterable_dataset(num_shards=3)),
}


def _cut(row):
    return {name: values[:3] for name, values in row.items()}


def whole_weights(trainer):
    if not isinstance(trainer.model, FullyShardedDataParallel):
        return trainer.model.state_dict()
    with FullyShardedDataParallel.summon_full_params(trainer.model):
        return {name: each.detach().clone() for name, each in trainer.model.named_parameters()}


def main(name, *words):
    arguments = {key: ast.literal_eval(value) for key, _, value in (word.partition("=") for word in words) if value}
    options = {key: arguments.pop(key) for key in ["resume_from_checkpoint"] if key in arguments}
    multiprocessing.current_process().name = "MainProcess"  # by which a seeded collator tells a worker
    transformers.set_seed(7)
    if "plain" not in words:  # in the foreground, so that a kill finds the same checkpoint every time
        manager = expmgr.ExperimentManager("trainer", checkpoint={"background": False}, mlflow={"enabled": False})
    if arguments.get("push_to_hub"):
        use_a_local_hub()
    trainer = (CASES | ON_TWO_RANKS | RESIZED | STATEFUL_STREAMS | EXPORTED | STOPPED_ONCE | OTHERS)[name](**arguments)
    trainer.add_callback(Points())
    trained = [weights for weights in trainer.model.parameters() if weights.requires_grad]
    trained[0].register_hook(lambda _: count("backward"))
    try:
        result = trainer.train(**options) if "plain" in words else manager.fit(trainer, **options)
    finally:
        if "wandb" in trainer.args.report_to:  # a forked launch runs no exit handlers
            sys.modules["wandb"].finish()
    trainer.save_model("saved")
    timeless = [
        {k: v for k, v in logs.items() if not k.endswith(("time", "_second"))} for logs in trainer.state.log_history
    ]
    ending = {
        "weights": whole_weights(trainer),
        "history": timeless,
        "step": result.global_step,
    }
    ending |= {"loss": result.training_loss, "best": trainer.state.best_metric, "next draw": torch.rand(1)}
    if trainer.is_world_process_zero():
        torch.save(ending, "result.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
