"""operations.py MODEL: a sample's operations in a step, and the most that a core does in a second.

They are those of the products and the direct convolutions. The peak is that of the faster of
torch's matrix product and isotrain's.
"""

import json
import sys
import timeit

import torch
from isotrain._kernels import products
from isotrain._kernels.choice import HAS_KERNELS
from peers.own_models import parts
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

SIDE = 768


def operations(name: str) -> float:
    """Each gradient takes as many as the forward pass. torch's count of them misses the groups."""
    model, _, step, data, batch_size = parts(name)
    with (
        FlopCounterMode(display=False) as counter,
        nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
    ):
        step(model, (data[0][:batch_size], data[1][:batch_size]))
    return 3 * float(counter.get_total_flops()) / batch_size


def peak() -> float:
    square: Tensor = torch.randn(SIDE, SIDE)
    calls = [lambda: square @ square] + [lambda: products.multiply(square, square)] * HAS_KERNELS
    return 2.0 * SIDE**3 / min(min(timeit.repeat(call, number=1, repeat=50)) for call in calls)


if __name__ == "__main__":
    print(json.dumps({"operations": operations(sys.argv[1]), "peak": peak()}))
