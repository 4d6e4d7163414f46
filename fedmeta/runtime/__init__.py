"""Running an experiment: the Grid that carries messages, and the stages around the apps."""
