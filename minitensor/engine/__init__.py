"""The engine: compiles a graph into an executable, caches that, and runs it.

`realize` is the entry for eager code. `graph` takes the data out of a graph, which leaves a cache
key. On a miss `compile` partitions and schedules it, `programs` compiles its kernels (with `tuning`
under `BEAM`), and `link` turns the schedule into commands (with `transfers` for collectives).
`executable` runs those, in `batches` for the back ends. `values` ties memory to nodes, `donation`
says when it may be overwritten, and `nans` is `CHECK_NAN`.
"""
