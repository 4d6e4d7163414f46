# @package _global_
# Every stage, for seconds. It checks an installation; its figures mean nothing.
defaults:
  - override /data: auto

preset: smoke
pretrain: {rounds: 2, episodes: 4, meta_batch: 2, inner_steps: 5, outer_rate: 1.0}
attack: {episodes: 8, meta_batch: 2, inner_steps: 5, outer_rate: 1.0}
recover: {rounds: 1}
eval:
  episodes: 3
  every: 1
  finetune: {steps: 5}
  matching: {steps: 2}
  sanitize: {steps: 5}
  scratch: {steps: 5}
