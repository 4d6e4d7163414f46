"""An experiment's stages, its schedule and its record. Only this package knows who is hostile."""
