"""JAX. A function's jaxpr becomes a graph, and each equation is computed by its own primitive."""
