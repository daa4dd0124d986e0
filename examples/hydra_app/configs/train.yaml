defaults:
  - _self_
  - callbacks: default
  - hparams_search: null

task_name: rings
seed: 12345
ckpt_path: null
optimized_metric: val/acc_best

paths:
  root_dir: ${oc.env:PROJECT_ROOT,.}
  data_dir: ${paths.root_dir}/data
  log_dir: ${paths.root_dir}/logs
  output_dir: ${hydra:runtime.output_dir}

data:
  _target_: rings.RingsData
  data_dir: ${paths.data_dir}
  batch_size: 32

model:
  _target_: rings.Classifier
  net: {_target_: rings.Net, width: 32}
  optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.05}
  scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true, patience: 1}

logger:
  csv: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: "${paths.output_dir}", name: csv}

trainer:
  _target_: lightning.Trainer
  default_root_dir: ${paths.output_dir}
  max_epochs: 8
  log_every_n_steps: 10
  enable_progress_bar: false

hydra:
  run:
    dir: ${paths.log_dir}/runs/${now:%Y-%m-%d_%H-%M-%S-%f}
  sweep:
    dir: ${paths.log_dir}/multiruns/${now:%Y-%m-%d_%H-%M-%S-%f}
