# One client trains on poisoned episodes for one round, and scales up its update.
name: boosted
