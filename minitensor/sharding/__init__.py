"""SPMD partitioning: from a graph of whole tensors to each device's work and the collectives.

`placement` picks a row of the table in `rules` for each node, by the `costs` of getting there.
`reshard` writes those choices into the graph, and `buckets` merges small all-reduces. `lower` then
makes the graph local, once for each of the `groups` of alike devices, with `collectives` between.

A placement along a mesh axis is written R (replicated), S(n) (split along axis n) or P (partial:
the devices' parts have yet to be reduced).
"""

from minitensor.sharding.buckets import bucket_all_reduces
from minitensor.sharding.lower import lower_to_devices
from minitensor.sharding.reshard import insert_reshards
from minitensor.sharding.shared_sums import finish_shared_sums
from minitensor.sharding.sparse_sums import gather_sparse_rows
from minitensor.uop.node import UOp
from minitensor.uop.rewrite import after_pass


def partition(sink: UOp) -> UOp:
    """The SINK with a MULTI for each root. Below those, every node is one group's local work."""
    sink = after_pass("finish shared sums", finish_shared_sums(gather_sparse_rows(sink)))
    sink = after_pass("share all-reduces", bucket_all_reduces(insert_reshards(sink)))
    return lower_to_devices(sink)
