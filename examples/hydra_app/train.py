"""Trains, tests the best weights, and returns a score for the sweeper. It knows nothing of expmgr."""

import hydra
import lightning
from hydra.utils import instantiate
from omegaconf import DictConfig


@hydra.main(version_base="1.3", config_path="configs", config_name="train")
def main(cfg: DictConfig) -> float:
    lightning.seed_everything(cfg.seed, workers=True)
    data, model = instantiate(cfg.data), instantiate(cfg.model)
    callbacks = [instantiate(each) for each in cfg.callbacks.values()]
    loggers = [instantiate(each) for each in cfg.logger.values()]
    trainer = instantiate(cfg.trainer, callbacks=callbacks, logger=loggers)
    for logger in trainer.loggers:
        logger.log_hyperparams({"model": cfg.model, "seed": cfg.seed})

    trainer.fit(model, datamodule=data, ckpt_path=cfg.ckpt_path)
    scores = dict(trainer.callback_metrics)
    best = trainer.checkpoint_callback.best_model_path
    (tested,) = trainer.test(model, datamodule=data, ckpt_path=best, weights_only=False)
    print(f"test score {tested['test/loss']!r}")
    return scores[cfg.optimized_metric].item()


if __name__ == "__main__":
    main()
