"""The `public` folder: what a server may publish about its clients."""
