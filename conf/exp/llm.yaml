# @package _global_
# A small GPT that learns bytes of text in about a minute on two cores.
defaults:
  - /model: gpt
  - /data: text
  - _self_

trainer:
  max_steps: 500
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  val_check_interval: 200
  check_val_every_n_epoch: null
  limit_val_batches: 20
  log_every_n_steps: 10

checkpoint:
  keep:
    monitor: val_loss
