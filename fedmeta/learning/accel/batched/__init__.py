"""The `batched` engine: many episodes as one computation, for GPUs."""
