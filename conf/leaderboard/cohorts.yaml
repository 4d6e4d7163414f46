# The jobs of `fedmeta leaderboard cohorts`: each attack under each defence, for each seed.
common:
  - experiment=cohorts
  - seed=0,1,2
  - federation.cohorts=1
  - federation.per_round=5
  - recover.rounds=0
  - recover.outer_rate=0.2  # honest updates are as long as in mid-training, which gives an attack cover
  - eval.views=1  # a second view weakens the attacks that are not aimed at it
  - eval.every=0
  - eval.curve_episodes=3
attacks:
  - [attack.trigger=warp]
  - [attack=a3fl]
  - [attack=skew, attack.trigger=stroke]
  - [attack=scar, attack.trigger=stroke]
  - [attack=bad_pfl, attack.epsilon=0.15]
  - [attack.sampled=true, attack.trigger=stroke, attack.episodes=15]
  - [attack=constrain_and_scale, attack.sampled=true, attack.attackers=10, attack.trigger=stroke, attack.cover=0.3, attack.episodes=3]
defenses:
  - [defense=none, "eval.adapters=[class_means,older_model,ft_sam,i_bau,anp,sanitize,local_only]"]
  - [federation.cohorts=5, federation.per_round=2, "eval.adapters=[vote,sanitized_vote]"]
  - [defense=bound, "eval.adapters=[class_means,sanitize]"]  # as a deployment has by default
  - [defense=alignins, "eval.adapters=[class_means,sanitize]"]
