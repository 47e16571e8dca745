"""What every op gets: registration, autograd, vmap, sharding, and the core's support."""
