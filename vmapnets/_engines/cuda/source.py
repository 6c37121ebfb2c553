"""Assembles the text to compile from the files in `kernel/` and from C that Python generates."""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vmapnets._data.encode.target_means import INNER_FOLDS
from vmapnets._data.read import inputs
from vmapnets._engines import contract
from vmapnets._engines.cuda import records
from vmapnets._engines.kinds import ADAM_EPSILON, TASKS
from vmapnets._rules import hashing, translation
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.hashing import spaced_position
from vmapnets._rules.losses import LossKind
from vmapnets._rules.stopping import DIVERGED, Progress
from vmapnets._util.arrays import Records

# Each variant of the kernels is compiled, and tested on a card, only once some member needs it.
# The first two are the general kernel, for which a network's shape is data.
ON_CHIP, OFF_CHIP, SHAPED = VARIANTS = ("on_chip", "off_chip", "shaped")
# CuPy adds `--ftz=true`. Divisions and roots are good to two units in the last place, and unlike
# exact ones they have no branch to a slow path.
OPTIONS = ("--std=c++17", "--prec-div=false", "--prec-sqrt=false")

_FOLDER = Path(__file__).with_name("kernel")
_INCLUDE = re.compile(r'^#include "(.+)".*$', re.MULTILINE)
_C_TYPES = {"u1": "unsigned char", "u4": "unsigned", "i4": "int", "f4": "float", "f8": "double"}
_SIZES = ("QUAD", "WARP", "MOST_THREADS", "MOST_CHUNK", "ROWS_AHEAD", "TILE_GROUP")
_KINDS_OF_INPUT = ("VALUE", "IS_MISSING", "ROBUST", "RAMP", "MEAN")
_HASHES = ("weight_draw", "centred", "order_key", "round_keys", "swap", "resampled")
_DROPOUT = ("dropout_row_key", "dropout_unit_key", "dropout_draw")


class Kernel(NamedTuple):
    """One unit of compilation: a variant of the kernel, with its shape and features."""

    variant: str
    shape: str = ""  # the #defines that make the network's shape a constant
    features: tuple[str, ...] = records.FEATURES

    @property
    def jobs(self) -> tuple[str, ...]:
        return ("train",) if self.variant == SHAPED else ("train", "judge", "to_pairs")

    def name(self, job: str) -> str:
        return f"{job}_{self.variant}"

    def with_features(self, features: list[str]) -> "Kernel":
        return self._replace(features=tuple(features))

    def text(self) -> str:
        """Return the whole source as one string, since CuPy's cache goes by that string."""
        mask = sum(1 << records.FEATURES.index(name) for name in self.features)
        is_shaped, is_on_chip = int(self.variant == SHAPED), int(self.variant != OFF_CHIP)
        head = _defines(IS_SHAPED=is_shaped, ON_CHIP=is_on_chip, FEATURES=mask)
        # These bounds leave each thread of the general kernel 128 registers.
        shape = self.shape or _team(records.MOST_THREADS, 1)
        return f"#define NAMED(job) job##_{self.variant}\n{head}{shape}{source()}"


def shaped_kernel(network: Records, layers: Records, team: int, resident: int) -> Kernel:
    """Return a shape's kernel: `team` threads per member, `resident` blocks per multiprocessor."""
    shape = _defines(NETWORK=_braced(network.item()), LAYERS=_braced(layers.tolist()))
    return Kernel(SHAPED, shape + _team(team, resident))


def _team(threads: int, resident: int) -> str:
    return _defines(
        TEAM=threads,
        IN_REGISTERS=int(threads < records.WARP),
        BLOCK_THREADS=max(threads, records.WARP),
        RESIDENT_BLOCKS=resident,
    )


def _defines(**values: object) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in values.items())


def _braced(value: Any) -> str:
    """Return nested sequences of whole numbers as an initializer of C."""
    if isinstance(value, tuple | list | np.ndarray):
        return "{" + ", ".join(map(_braced, value)) + "}"
    return f"{int(value)}u"


@cache
def source() -> str:
    """Return the text that all kernels have in common."""

    def included(match: re.Match[str]) -> str:
        name = match[1]
        text = _generated() if name == "generated.h" else (_FOLDER / name).read_text("utf-8")
        return f'#line 1 "{name}"\n{text}'

    return _INCLUDE.sub(included, (_FOLDER / "kernel.cu").read_text("utf-8"))


def _generated() -> str:
    hashes = [getattr(hashing, name) for name in (*_HASHES, *_DROPOUT)]
    fields = ", ".join(f"record.{name}" for name in Progress._fields)
    return "\n".join(
        [
            *_constants(),
            *(_struct(name, dtype) for name, dtype in records.STRUCTS.items()),
            f"#define FIELDS_OF_PROGRESS(record) {fields}",
            translation.source(),
            *map(translation.function, [*hashes, spaced_position, ramp, squash]),
        ]
    )


def _constants() -> list[str]:
    counts = {
        **{name: getattr(records, name) for name in _SIZES},
        **{name: place for place, name in enumerate(records.FEATURES)},
        **{name: getattr(contract, name) for name in ("ERROR", "RIGHT", "LOSS")},
        **{name.upper(): place for place, name in enumerate(records.REGIONS)},
        **{name.upper(): place for place, name in enumerate(TASKS)},
        **{form.name: form.value for form in LossKind},
        "SUMS": len(contract.SUMS),
        "ACTIVATIONS": len(ACTIVATIONS),
        "RELU": list(ACTIVATIONS).index("relu"),
        "HEADER_FLOATS": records.HEADER_FLOATS,
        "SHUFFLE_ROUNDS": hashing.SHUFFLE_ROUNDS,
        "INNER_FOLDS": INNER_FOLDS,
        "DIVERGED": DIVERGED,
    }
    return [
        *(f"constexpr unsigned {name} = {value};" for name, value in counts.items()),
        *(f"constexpr int {name} = {getattr(inputs, name)};" for name in _KINDS_OF_INPUT),
        f"constexpr float ADAM_EPSILON = {ADAM_EPSILON}f;",
    ]


def _struct(name: str, dtype: Any) -> str:
    lines = [
        f"  {_c_type(dtype[field].base)} {field}{''.join(f'[{n}]' for n in dtype[field].shape)};"
        for field in dtype.names
    ]
    size = f'static_assert(sizeof({name}) == {dtype.itemsize}, "as in records.py");'
    alignment = f"alignas({dtype.metadata['alignment']}) " if dtype.metadata else ""
    return "\n".join([f"struct {alignment}{name} {{", *lines, "};", size])


def _c_type(dtype: np.dtype) -> str:
    if dtype.names:
        return next(name for name, known in records.STRUCTS.items() if known == dtype)
    if dtype.metadata:
        return f"{dtype.metadata['target']}*"
    return _C_TYPES[dtype.str[1:]]
