# Strided convolutions, as in the thesis and in Reptile.
name: conv4
