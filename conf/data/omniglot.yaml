name: omniglot
