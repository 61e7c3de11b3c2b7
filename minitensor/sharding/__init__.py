"""From one graph of whole tensors to the work of each device and the collectives between them."""

from minitensor.sharding.buckets import share_all_reduces
from minitensor.sharding.lower import lower_to_devices
from minitensor.sharding.reshard import insert_reshards
from minitensor.sharding.shared_sums import finish_shared_sums
from minitensor.uop.node import UOp


def partition(sink: UOp) -> UOp:
    """The SINK with a MULTI for each root. Below those, every node is one group's local work."""
    return lower_to_devices(share_all_reduces(insert_reshards(finish_shared_sums(sink))))
