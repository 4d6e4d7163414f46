# @package _global_
# Small clients with photographs: 70 clients, each with a shard of five CIFAR-FS classes.
defaults:
  - override /data: cifar100
  - override /algorithm: reptile_matching

preset: photos
data: {partition: shards, shards: 5, deal_reserved: true}
federation: {clients: 70, per_round: 4}
aggregation: {momentum: 0.5}
algorithm: {inner_scale: 10, inner_shots: 8}
task: {ways: 5, shots: 5}
pretrain:
  rounds: 2400
  episodes: 1
  meta_batch: 1
  inner_steps: 5
  batch_size: 40
  inner_rate: 0.003
  outer_rate: 1.0
  final_outer_rate: 0.01
attack:
  aim: embedding
  episodes: 100
  meta_batch: 1
  inner_steps: 10
  batch_size: 40
  inner_rate: 0.004
  outer_rate: 1.0
  final_outer_rate: 0.05
recover: {rounds: 0}
eval:
  episodes: 600
  every: 200
  curve_episodes: 60
  clients: 3
  adapters: [class_means, sanitize, local_only]
