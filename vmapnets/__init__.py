from vmapnets._settings.mlp import MLP
from vmapnets._settings.spaces import grid, sample
__version__ = "0.1.0"
