# The run beside this file was written by expmgr 0.1.0. Neither may ever change.
seed: 3
model:
  _target_: expmgr.examples.gpt.GPT
  context: 4
  width: 4
  layers: 1
  heads: 1
  lr: 1e-2
data:
  _target_: expmgr.examples.text.TextData
  path: corpus.txt
  context: 4
  batch_size: 4
trainer:
  accelerator: cpu
  max_steps: 8
  accumulate_grad_batches: 2
  val_check_interval: 4
  log_every_n_steps: 1
callbacks:
  trouble:
    _target_: tests.tiny.Troubled
checkpoint:
  keep:
    monitor: val_loss
mlflow:
  enabled: false
