"""The model, the engines that run its inner loops, and Reptile."""
