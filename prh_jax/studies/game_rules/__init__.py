"""The games and the ways of writing them down, as `prh_jax.games` offers them. Loads no JAX."""
