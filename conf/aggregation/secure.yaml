# Flower's SecAgg+: the server sees only the weighted sum of the updates.
name: secure
