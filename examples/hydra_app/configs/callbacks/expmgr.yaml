# All that this project adds for expmgr. Choose it with callbacks=expmgr.
defaults:
  - default
  - _self_

expmgr_checkpoint:
  _target_: expmgr.CheckpointCallback
  name: ${task_name}
  keep: {monitor: val/acc, mode: max}

expmgr_preemption:
  _target_: expmgr.PreemptionCallback
