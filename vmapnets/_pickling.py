"""Gives everything that a user can pickle the module `vmapnets`, so that files here may move."""

from typing import Any

from vmapnets._data.encode.scaling import Scaling
from vmapnets._display.views import Plan
from vmapnets._io.legacy import restore_module_paths
from vmapnets._learner import Learner
from vmapnets._predictor import Distribution
from vmapnets._settings.functions import SavedFunction, SavedLoss, SavedNetwork
from vmapnets._settings.options import Last, Per
from vmapnets._state.member_rows import MemberRows

# Users get these from public calls and never make them, so they are not listed in `__all__`.
_RETURNED = (
    *(Distribution, Last, Learner, MemberRows, Per, Plan),
    *(SavedFunction, SavedLoss, SavedNetwork, Scaling),
)


def publish(package: dict[str, Any]) -> None:
    """Move the public names to `vmapnets`, whose namespace is `package`."""
    public = {name: package[name] for name in package["__all__"]}
    public |= {kind.__name__: kind for kind in _RETURNED}
    for value in public.values():
        value.__module__ = package["__name__"]

    def find(name: str) -> Any:
        if name not in public:
            raise AttributeError(f"module 'vmapnets' has no attribute {name!r}")
        return public[name]

    package["__getattr__"] = find
    restore_module_paths(public)
