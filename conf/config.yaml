# docs/settings.md lists every key. The options of data, model, algorithm, attack and defense are
# the components of that kind, so they need no files here.
defaults:
  - data: omniglot
  - model: conv4
  - algorithm: reptile
  - attack: boosted
  - defense: none
  - aggregation: plain
  - dp: none
  - reporting: none
  - runtime: local
  - experiment: quickstart
  - _self_
