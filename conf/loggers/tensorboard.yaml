# Needs the tensorboard package. It writes under the run's files/ folder.
tensorboard:
  _target_: lightning.pytorch.loggers.TensorBoardLogger
  name: tensorboard
