"""Models, the engines that compute them, and the algorithms that train them."""
