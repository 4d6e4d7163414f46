"""The rules by which a server combines a round's updates: the mean, robust rules, and DP."""
