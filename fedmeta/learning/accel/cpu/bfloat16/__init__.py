"""The `cpu` engine under `precision=bfloat16`. Weights, sums and Adam stay in float32."""
