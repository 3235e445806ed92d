"""Exact nearest-neighbour search, which `metrics.neighbours.Search` starts.

`space` turns rows into points. One of three searches then proposes candidates: `passes` in JAX,
`host_passes` in NumPy, or `sharded_passes` for sharded rows. All three leave the choice among the
candidates to `ranking`, so that they break ties alike.
"""
