"""Compiles a tile's programs, once each and from shapes alone, so that compiles can begin early."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import jax
import numpy as np
from jax.stages import Compiled, Lowered, Traced

from vmapnets._data.dataset import Dataset
from vmapnets._data.splits import SAMPLE, VALIDATION
from vmapnets._engines.contract import Device, Signals
from vmapnets._engines.stacked import cache, devices, options, program, rows
from vmapnets._engines.stacked.stacks import ProgramSpec
from vmapnets._rules.stopping import PROGRESS
from vmapnets._util.arrays import Pytree
from vmapnets._util.grouping import bucket
from vmapnets._util.jax_runtime import plain_settings

Name = Literal["first_state", "first_moments", "train", "judge"]

# A layer has about this many values in a call of "judge", to fit a GPU's memory or a CPU's cache.
_GPU_JUDGED_VALUES, _CPU_JUDGED_VALUES = 2**26, 2**17
_BYTES_PER_JUDGED_VALUE = 64  # This keeps evaluation to a small share of the device's memory.


@contextmanager
def _tracing_for(handle: jax.Device) -> Iterator[None]:
    """Apply our JAX settings in this thread only, whatever the user has chosen."""
    with jax.default_device(handle), plain_settings(), devices.reporting_memory():
        yield


class Programs:
    """The compiled functions of `program.py` for one spec, tile size, dataset and device."""

    def __init__(self, spec: ProgramSpec, tile: int, data: Dataset, device: Device) -> None:
        self.spec, self.tile, self.device = spec, tile, device
        self.handle = devices.handle(device)
        self.data = rows.upload(data, device)
        self.judged_rows = self._judged_rows(data)
        self._futures: dict[tuple[Name, int], Future[Compiled]] = {}

    def compile_ahead(self) -> None:
        """Start compiling the programs that a GPU's job needs, in threads, the slowest first."""
        names: list[Name] = ["train", "judge", "first_state"]
        for name in names:
            future, is_new = self._entry(name, VALIDATION)
            if is_new:
                arguments = partial(self.trace, name, VALIDATION, self.handle), future
                threading.Thread(target=self._compile, args=arguments, name="vmapnets").start()

    def get(self, name: Name, signals: Signals, part: int = VALIDATION) -> Callable[..., Pytree]:
        """Return a program once it is compiled. For "judge", `part` says which rows it reads."""
        future, is_new = self._entry(name, part)
        return self._ready(future, is_new, partial(self.trace, name, part, self.handle), signals)

    def for_rows(
        self, name: Literal["step_on", "outputs_for"], arguments: Pytree, signals: Signals
    ) -> Callable[..., Pytree]:
        """Return a program of a learner, for arguments of these shapes."""
        leaves, tree = jax.tree.flatten(arguments)
        rest = name, self.handle, tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        entry = cache.entry(cache.Key(self.spec, self.tile, self.device, rest))
        function = partial(getattr(program, name), self.spec)
        trace = partial(_traced, function, arguments, self.handle, name == "step_on")
        return self._ready(*entry, trace, signals)

    def _ready(
        self, future: Future[Compiled], is_new: bool, trace: Callable[[], Traced], signals: Signals
    ) -> Callable[..., Pytree]:
        if not future.done():
            with signals.compiling(f"compiling for the shape {self.spec.architecture.text}"):
                if is_new:
                    self._compile(trace, future)
                future.result()
        return partial(_execute, future.result())

    def trace(self, name: Name, part: int, handle: jax.Device) -> Traced:
        spec = self.spec
        progress, fixed = (
            jax.ShapeDtypeStruct((self.tile, record.itemsize // 4), np.uint32)
            for record in (PROGRESS, rows.row_type(spec))
        )
        state = jax.eval_shape(partial(program.first_state, spec), progress, fixed)
        rest = fixed, self._data_for(name, part), jax.ShapeDtypeStruct((3,), np.uint32)
        arguments = {
            "first_state": (progress, fixed),
            "first_moments": (state.weights, fixed),
            "train": (state, *rest),
            "judge": (state._replace(moments=None), *rest),
        }[name]
        static = (spec, self.judged_rows) if name == "judge" else (spec,)
        function = partial(getattr(program, name), *static)
        return _traced(function, arguments, handle, name == "train")

    def _entry(self, name: Name, part: int) -> tuple[Future[Compiled], bool]:
        """Return the future program, and whether the caller must compile it."""
        part = part if name == "judge" and self.data.validation_data else VALIDATION
        if (name, part) in self._futures:
            return self._futures[name, part], False
        data = self._data_for(name, part)
        rest = name, self.handle, data and data.shapes(), name == "judge" and self.judged_rows
        key = cache.Key(self.spec, self.tile, self.device, rest)
        self._futures[name, part], is_new = cache.entry(key)
        return self._futures[name, part], is_new

    def _data_for(self, name: Name, part: int) -> rows.DeviceData | None:
        return {"train": self.data, "judge": self.data.of(part)}.get(name)

    def _compile(self, trace: Callable[[], Traced], future: Future[Compiled]) -> None:
        """Compile into `future`. An error is kept there for whoever needs the program."""
        try:
            with _tracing_for(self.handle):
                lowered = trace().lower()
                future.set_result(_with_options(lowered, options.for_device(self.handle)))
        except BaseException as error:
            future.set_exception(error)

    def _judged_rows(self, data: Dataset) -> int:
        """Return the rows in one call of "judge". There are few sizes, since each is a compile."""
        row = self.tile * max(self.spec.architecture.widest, data.table.row_bytes // 4)
        if not self.device.is_gpu:
            # A Network's `widest` is what its gradient keeps, and evaluation takes no gradient.
            least = 16 if self.spec.architecture.is_dense else max(16, 4 * self.spec.batch)
            return min(bucket(max(least, _CPU_JUDGED_VALUES // row), 1), 256)
        longest = data.splits.count[:, SAMPLE:].max()
        enough = next((size for size in (64, 256) if longest <= size), 1024)
        values = int(min(_GPU_JUDGED_VALUES, self.device.memory / _BYTES_PER_JUDGED_VALUE))
        return min(bucket(max(16, values // row), 1), enough)


def _traced(
    function: Callable[..., Pytree], arguments: Pytree, handle: jax.Device, donates: bool
) -> Traced:
    """Trace on the shapes of `arguments`. If it `donates`, a call takes over the first's memory."""
    sharding = jax.sharding.make_single_device_sharding(handle)
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments
    )
    return jax.jit(function, donate_argnums=(0,) if donates else ()).trace(*shapes)


def _execute(compiled: Compiled, *arguments: Pytree) -> Pytree:
    """Run a program. A member may diverge, so NaN is no error even under `jax_debug_nans`."""
    with jax.debug_nans(False), jax.debug_infs(False), devices.reporting_memory():
        return compiled(*arguments)


def _with_options(lowered: Lowered, chosen: dict[str, Any]) -> Compiled:
    try:
        return lowered.compile(chosen or None)
    except jax.errors.JaxRuntimeError as error:
        if "option" not in str(error):
            raise
        return lowered.compile()  # XLA's options come and go, and ours only save time.
