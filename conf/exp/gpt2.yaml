# @package _global_
# Fine-tunes a pretrained GPT-2 on your text. Needs the gpt2 extra.
defaults:
  - /model: pretrained
  - /data: text
  - _self_

data:
  _target_: expmgr.examples.pretrained.TokenizedText
  tokenizer: ${model.name}
  batch_size: 2

trainer:
  max_steps: 100
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  val_check_interval: 100
  check_val_every_n_epoch: null
  limit_val_batches: 10
  log_every_n_steps: 5

checkpoint:
  keep:
    monitor: val_loss
