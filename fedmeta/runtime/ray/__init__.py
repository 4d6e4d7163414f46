"""The `ray` runtime. Only this package imports Ray."""
