# @package _global_
# 8 batches an epoch and 2 a step, with a validation after every fourth batch: 12 steps in all.
model:
  _target_: tests.helpers.tiny.Model
  lr: 0.01
  pause: 0.0
data:
  _target_: tests.helpers.tiny.Data
  size: 30
  num_workers: 0
callbacks:
  witness:
    _target_: tests.helpers.tiny.Witness
trainer:
  accelerator: cpu
  max_epochs: 3
  accumulate_grad_batches: 2
  val_check_interval: 0.5
  log_every_n_steps: 1
mlflow:
  enabled: false
