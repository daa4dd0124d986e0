"""A character model that draws random windows ahead, and keeps its counters in module-level variables."""

import math
import time

import torch
from torch import nn

import expmgr  # adopted

CONTEXT, ROWS, MAX_STEPS, EVAL_EVERY = 6, 4, 12, 4

torch.manual_seed(0)
text = torch.tensor([ord(letter) % 27 for letter in "the quick brown fox jumps over the lazy dog " * 9])
model = nn.Sequential(nn.Embedding(27, 8), nn.Dropout(0.1), nn.Flatten(), nn.Linear(8 * CONTEXT, 27))
optimizer = torch.optim.AdamW(model.parameters())
scaler = torch.amp.GradScaler("cpu", growth_interval=3)


def draw():
    global tokens_seen
    tokens_seen += ROWS * CONTEXT
    starts = torch.randint(len(text) - CONTEXT, (ROWS,))
    return torch.stack([text[start : start + CONTEXT] for start in starts]), text[starts + CONTEXT]


@torch.no_grad()
def estimate_loss():
    model.eval()
    losses = [nn.functional.cross_entropy(model(x), y).item() for x, y in (draw(), draw())]
    model.train()
    return sum(losses) / len(losses)


with expmgr.ExperimentManager("script").loop(model=model, optimizer=optimizer) as loop:  # adopted
    step, tokens_seen, best_loss, smoothed = 0, 0, math.inf, None
    x, y = draw()
    last_time = time.time()
    while step < MAX_STEPS:
        for group in optimizer.param_groups:
            group["lr"] = 0.3 * min((step + 1) / 3, 1 - step / MAX_STEPS)
        logits = model(x)
        loss = nn.functional.cross_entropy(logits, y)
        x, y = draw()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        smoothed = loss.item() if smoothed is None else 0.9 * smoothed + 0.1 * loss.item()
        seconds, last_time = time.time() - last_time, time.time()
        step += 1
        if step % EVAL_EVERY == 0:
            val_loss = estimate_loss()
            print(f"RESULT step {step}: {smoothed!r} {val_loss!r} {tokens_seen} {scaler.get_scale()}")
            if val_loss < best_loss:
                best_loss = val_loss
                torch.save(model.state_dict(), "best.pt")
        loop.step()  # adopted

print(f"RESULT end: {best_loss!r} {step}")
torch.save(model.state_dict(), "last.pt")
