"""Triggers, poisoned episodes and boosting."""
