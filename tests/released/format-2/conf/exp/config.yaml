model:
  _target_: parts.Net
  frozen: 20000
trainer:
  accelerator: cpu
  max_epochs: 3
  log_every_n_steps: 1
checkpoint:
  incremental: true
mlflow:
  enabled: false
