seed: 0
model:
  _target_: parts.Net
  frozen: 20000
data: {}
callbacks: {}
loggers: {}
trainer:
  precision: null
  fast_dev_run: false
  max_epochs: 3
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  use_distributed_sampler: true
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  callbacks: null
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  logger: false
  limit_test_batches: null
  limit_predict_batches: null
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  inference_mode: true
  profiler: null
  detect_anomaly: false
  barebones: false
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
run:
  root: null
  name: null
  id: null
  tag: null
  ignore: []
  secrets: []
  test: null
resume:
  mode: auto
  checkpoint: null
  load: all
  skip_batches: 0
  allow_resize: false
  trust_pickle: false
  exact: true
  on_mismatch: warn
  unchecked: []
  streams: auto
preemption:
  enabled: true
  signals:
  - SIGTERM
  - SIGUSR1
  grace_seconds: null
  max_seconds: null
  requeue: auto
  cloud: null
  stall_seconds: null
  max_restarts: 0
checkpoint:
  enabled: true
  on_crash: true
  on_nan: warn
  background: true
  incremental: true
  keep_objects: false
  every_steps: null
  every_seconds: auto
  keep:
    last: 2
    best: 1
    monitor: null
    mode: min
    every_steps: null
mlflow:
  enabled: false
  tracking_uri: null
  experiment: null
