# The jobs of `fedmeta leaderboard small_clients`: each attack under each defence, for each seed.
common:
  - experiment=small_clients
  - data=omniglot
  - seed=0,1,2
  - recover.outer_rate=0.2  # honest updates are as long as in mid-training, which gives an attack cover
  - eval.clients=1
  - eval.every=0
  - eval.curve_episodes=3
targets:  # by data set and seed. They were drawn at random, and seed 0 has the default.
  omniglot:
    1:
      - attack.target=Malay_(Jawi_-_Arabic)/character25
      - attack.backdoor=[Glagolitic/character15,Avesta/character13,Sanskrit/character37,Anglo-Saxon_Futhorc/character06]
    2:
      - attack.target=Tengwar/character19
      - attack.backdoor=[Sanskrit/character19,Old_Church_Slavonic_(Cyrillic)/character13,Ge_ez/character15,Manipuri/character38]
attacks:
  - [attack.trigger=warp]
  - [attack=a3fl]
  - [attack=skew, attack.trigger=stroke]
  - [attack=bad_pfl, attack.epsilon=0.15]
  - [attack=constrain_and_scale, attack.trigger=stroke, attack.cover=0.3, attack.retrain=false, attack.rounds=300]
defenses:
  - [defense=none, "eval.adapters=[class_means,ft_sam,i_bau,anp,sanitize,local_only]"]
  - [defense=alignins, "eval.adapters=[class_means,sanitize]"]
