# @package _global_
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 3
    n_jobs: 1
    sampler: {seed: 1234}
    params:
      model.optimizer.lr: interval(0.001, 0.1)
      model.net.width: choice(16, 32)
