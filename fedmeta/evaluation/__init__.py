"""Accuracy and backdoor success, with intervals."""
