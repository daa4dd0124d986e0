seed_everything: 7
trainer:
  max_epochs: 6
  log_every_n_steps: 10
  enable_progress_bar: false
  callbacks:
    - class_path: LearningRateMonitor
model:
  width: 24
optimizer:
  class_path: AdamW
  init_args: {lr: 0.01}
lr_scheduler:
  class_path: CosineAnnealingLR
  init_args: {T_max: 6}
