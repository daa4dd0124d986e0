"""A fine-tune under accelerate, with accumulation whose last window in each epoch is short."""

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import expmgr  # adopted

EPOCHS = 3

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, attention_dropout=0.1, **sizes))
rows = torch.randint(32, (10 * accelerator.num_processes + 5, 8))
train, held_out = DataLoader(rows[5:], 2, shuffle=True), DataLoader(rows[:5], 2)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, 3 * EPOCHS * accelerator.num_processes)
model, optimizer, schedule, train, held_out = accelerator.prepare(model, optimizer, schedule, train, held_out)
set_seed(0, device_specific=True)

best, updates = float("inf"), 0
with expmgr.ExperimentManager("script", seed=0).loop(model=model, optimizer=optimizer) as loop:  # adopted
    for epoch in loop.epochs(EPOCHS):  # adopted
        model.train()
        total, seen = 0, []
        for tokens in loop.steps(train):  # adopted
            with accelerator.accumulate(model):
                outputs = model(input_ids=tokens, labels=tokens)
                total += outputs.loss.detach()
                accelerator.backward(outputs.loss)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            updates += accelerator.sync_gradients
            seen += accelerator.gather(tokens).tolist()
        assert sorted(seen) == sorted(rows[5:].tolist())
        model.eval()
        with torch.no_grad():
            scores = [
                accelerator.gather_for_metrics(model(input_ids=tokens).logits.mean((1, 2))) for tokens in held_out
            ]
        score = torch.cat(scores).mean().item()
        accelerator.print(f"RESULT epoch {epoch}: {updates} updates, {total.item()!r} {score!r}")
        if score < best:
            best = score
            accelerator.save(accelerator.unwrap_model(model).state_dict(), "best.pt")

accelerator.print(f"RESULT end: {best!r} {updates}")
accelerator.save(accelerator.unwrap_model(model).state_dict(), "last.pt")
accelerator.end_training()
