"""Exact nearest-neighbour search, which `metrics.neighbours.Search` starts.

`space` turns rows into points, and `passes` searches them in JAX, on one device or on any mesh. The
`host_` modules search in NumPy, which on a lone CPU is quicker and compiles nothing. Both leave the
choice among the candidates to `ranking`, so that they break ties alike.
"""
