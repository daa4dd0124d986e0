# python -m expmgr.train -m hydra/launcher=slurm hydra.launcher.partition=... Needs the submitit extra.
defaults:
  - submitit_slurm

timeout_min: 240
signal_delay_s: 120
# Applies only to submitit's own handler, which expmgr stands in for while it trains.
max_num_timeout: 1000
additional_parameters:
  requeue: true
  # Instead of USR2, on which submitit leaves in mid-step.
  signal: TERM@${hydra.launcher.signal_delay_s}
