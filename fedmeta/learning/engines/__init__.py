"""The engines, which compute a model's features and gradients. `base.Engine` is their interface."""
