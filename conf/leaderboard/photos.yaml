# The jobs of `fedmeta leaderboard photos`: each attack under each defence.
common:
  - experiment=photos
  - recover.outer_rate=0.2  # honest updates are as long as in mid-training, which gives an attack cover
  - eval.clients=1
  - eval.episodes=100
  - eval.every=0
  - eval.curve_episodes=3
attacks:
  - [attack=skew, attack.trigger=stroke]
  - [attack=bad_pfl, attack.epsilon=0.03]
defenses:
  - [defense=none, "eval.adapters=[class_means,sanitize,local_only]"]
  - [defense=none, "eval.adapters=[class_means,ft_sam,i_bau,anp]", "eval.models=[poisoned]"]  # they are slow
  - [defense=alignins, "eval.adapters=[class_means,sanitize]"]
