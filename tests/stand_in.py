"""A GPU for machines without one: a CPU device of JAX that the stacked engine takes for a card."""

import jax

from vmapnets._engines.contract import Found
from vmapnets._engines.device import Device
from vmapnets._engines.stacked.engine import StackedEngine


def stand_in_gpu():
    return Device("gpu", 0, memory=1e10, handle=jax.devices("cpu")[-1])


class WithStandIn(StackedEngine):
    def devices(self, request):
        return Found([stand_in_gpu()]) if request.kind == "gpu" else super().devices(request)
