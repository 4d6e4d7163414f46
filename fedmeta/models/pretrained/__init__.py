"""A pretrained backbone: its files, its frozen module, and what the federation adds to it."""
