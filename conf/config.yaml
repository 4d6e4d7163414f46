# fedmeta/config/schema.py has every key and its default.
defaults:
  - fedmeta_schema
  - data: omniglot
  - model: conv4
  - attack: boosted
  - aggregation: plain
  - runtime: local
  - experiment: quickstart
  - _self_
