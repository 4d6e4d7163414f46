# @package _global_
defaults:
  - override /data: auto

preset: quickstart
