"""`python -m fedmeta.learning.batched` checks and times the batched engine."""
