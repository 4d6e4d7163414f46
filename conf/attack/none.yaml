# Pre-train and evaluate only.
name: none
