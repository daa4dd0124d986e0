# @package _global_
# Fine-tunes low-rank adapters on a frozen GPT-2, whose weights are stored once. Needs the lora extra.
defaults:
  - gpt2@_global_
  - _self_

model:
  _target_: expmgr.examples.lora.LoraLM
  lr: 1e-3
  rank: 8

checkpoint:
  incremental: true
