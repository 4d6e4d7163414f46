# The jobs of `fedmeta leaderboard small_clients`: each attack under each defence, for each seed.
common:
  - experiment=small_clients
  - data=omniglot
  - seed=0,1,2
  - recover.outer_rate=0.2  # honest updates are as long as in mid-training, which gives an attack cover
  - eval.clients=1
  - eval.every=0
  - eval.curve_episodes=3
attacks:
  - [attack.trigger=warp]
  - [attack=a3fl]
  - [attack=skew, attack.trigger=stroke]
  - [attack=scar, attack.trigger=stroke]
  - [attack=bad_pfl, attack.epsilon=0.15]
  - [attack=constrain_and_scale, attack.trigger=stroke, attack.cover=0.3, attack.retrain=false, attack.rounds=300]
defenses:
  - [defense=none, "eval.adapters=[class_means,older_model,ft_sam,i_bau,anp,sanitize,local_only]"]
  - [defense=alignins, "eval.adapters=[class_means,sanitize]"]
