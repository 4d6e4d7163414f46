"""Pages and figures: a run's report, its public folder, and comparisons of many runs."""
