"""What is stored: the run folder, checkpoints, caches, and migrations of older formats."""
