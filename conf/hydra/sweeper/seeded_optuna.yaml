# hydra/sweeper=seeded_optuna. Needs the optuna extra.
# With a seed and no storage, a relaunch proposes the same trials again. Finished ones return their stored result at
# once, so the search goes on from where it was interrupted.
defaults:
  - optuna

sampler:
  seed: 0
storage: null
n_jobs: 1
n_trials: 20
direction: ${checkpoint.keep.mode}imize
