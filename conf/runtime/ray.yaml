# Clients and evaluation run on Ray: one started here, or the cluster at runtime.address.
name: ray
