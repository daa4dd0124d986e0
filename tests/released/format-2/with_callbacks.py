import lightning
from parts import Net

import expmgr

callbacks = [expmgr.CheckpointCallback("callbacks", mlflow={"enabled": False}), expmgr.PreemptionCallback()]
options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(accelerator="cpu", max_epochs=3, log_every_n_steps=1, callbacks=callbacks, **options).fit(Net())
