"""Fused kernels for Conv4. No method imports them: `Network.fit` and `Engine.fit` choose them."""
