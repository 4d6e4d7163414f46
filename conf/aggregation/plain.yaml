# The server sees each client's update.
name: plain
