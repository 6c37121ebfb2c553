"""The engines. Of two that can train a member, the earlier has it unless the later is cheaper."""

from vmapnets._engines.contract import Engine
from vmapnets._engines.fused.engine import FusedEngine
from vmapnets._engines.stacked.engine import StackedEngine

ENGINES: dict[str, Engine] = {
    "fused": FusedEngine(),
    "stacked": StackedEngine(),
}
