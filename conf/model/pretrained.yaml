_target_: expmgr.examples.pretrained.PretrainedLM
name: distilbert/distilgpt2  # on huggingface.co, or a folder
lr: 1e-4
weight_decay: 0.01
warmup_steps: 10
