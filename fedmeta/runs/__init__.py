"""What is stored: the run folder, checkpoints, the pre-training cache and the report."""
