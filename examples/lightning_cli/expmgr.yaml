# All that this project adds for expmgr. The + appends to the callbacks of config.yaml.
trainer:
  callbacks+:
    - class_path: expmgr.CheckpointCallback
      init_args: {name: waves, keep: {monitor: val_loss}}
    - class_path: expmgr.PreemptionCallback
