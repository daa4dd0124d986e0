# +loggers=csv, or +loggers=[csv,tensorboard]. It writes under the run's files/ folder.
csv:
  _target_: lightning.pytorch.loggers.CSVLogger
  name: csv
