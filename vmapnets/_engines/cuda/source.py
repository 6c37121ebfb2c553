"""The text that is compiled: the files in `kernel/`, and what is generated from Python."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from vmapnets import _hashing
from vmapnets._data import inputs
from vmapnets._data.splits import spaced_position
from vmapnets._data.target_means import LOTS
from vmapnets._engines import trainer
from vmapnets._engines.cuda import records
from vmapnets._engines.kinds import ADAM_EPSILON, TASKS
from vmapnets._rules import as_c
from vmapnets._rules.activations import ACTIVATIONS
from vmapnets._rules.encodings import ramp, squash
from vmapnets._rules.loss import Form
from vmapnets._rules.stopping import DIVERGED, Progress

# Each variant of the kernels is compiled, and tested on a card, only once some member needs it.
ON_CHIP, OFF_CHIP = VARIANTS = ("on_chip", "off_chip")
JOBS = ("train", "judge")
# CuPy adds `--ftz=true`. Divisions and roots are good to two units in the last place, and unlike
# exact ones they have no branch to a slow path.
OPTIONS = ("--std=c++17", "--prec-div=false", "--prec-sqrt=false")

_FOLDER = Path(__file__).with_name("kernel")
_INCLUDE = re.compile(r'^#include "(.+)".*$', re.MULTILINE)
_C_TYPES = {"u1": "unsigned char", "u4": "unsigned", "i4": "int", "f4": "float", "f8": "double"}
_KINDS_OF_INPUT = ("VALUE", "IS_MISSING", "ROBUST", "RAMP", "MEAN")
_HASHES = ("weight_draw", "centred", "order_key", "round_keys", "swap", "resampled")
_DROPOUT = ("dropout_row_key", "dropout_unit_key", "dropout_draw")


def options(variant: str) -> tuple[str, ...]:
    return (*OPTIONS, f"-DONLY_{variant.upper()}")


def kernel_names(variant: str) -> list[str]:
    return [f"{job}_{variant}" for job in JOBS]


@cache
def source() -> str:
    """All in one string, since CuPy names a cached kernel after that alone."""

    def included(match: re.Match[str]) -> str:
        name = match[1]
        text = _generated() if name == "generated.h" else (_FOLDER / name).read_text()
        return f'#line 1 "{name}"\n{text}'

    return _INCLUDE.sub(included, (_FOLDER / "kernel.cu").read_text())


def _generated() -> str:
    hashes = [getattr(_hashing, name) for name in (*_HASHES, *_DROPOUT)]
    fields = ", ".join(f"record.{name}" for name in Progress._fields)
    return "\n".join(
        [
            *_constants(),
            *(_struct(name, dtype) for name, dtype in records.STRUCTS.items()),
            f"#define FIELDS_OF_PROGRESS(record) {fields}",
            as_c.source(),
            *map(as_c.function, [*hashes, spaced_position, ramp, squash]),
        ]
    )


def _constants() -> list[str]:
    counts = {
        **{name: getattr(records, name) for name in ("QUAD", "WARP", "MOST_THREADS")},
        **{name: getattr(trainer, name) for name in ("ERROR", "RIGHT", "LOSS")},
        **{name.upper(): place for place, name in enumerate(records.REGIONS)},
        **{name.upper(): place for place, name in enumerate(TASKS)},
        **{form.name: form.value for form in Form},
        "SUMS": len(trainer.SUMS),
        "ACTIVATIONS": len(ACTIVATIONS),
        "SHUFFLE_ROUNDS": _hashing.SHUFFLE_ROUNDS,
        "LOTS": LOTS,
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
    return "\n".join([f"struct {name} {{", *lines, "};", size])


def _c_type(dtype: np.dtype) -> str:
    if dtype.metadata:
        return f"{dtype.metadata['target']}*"
    if dtype.names:
        return next(name for name, known in records.STRUCTS.items() if known == dtype)
    return _C_TYPES[dtype.str[1:]]
