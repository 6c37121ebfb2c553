"""How many epochs and steps one call of the training program takes."""

import numpy as np

from vmapnets._engines.stacked.form import Form, bucket
from vmapnets._engines.stacked.program import MOST_EPOCHS, Lengths, val_chunk

_GPU_FEWEST_STEPS = 32  # in a call, so that its launch is hidden behind the one before
_GPU_MOST_STEPS = 256


def plan_round(
    form: Form, recipes: np.ndarray, progress: np.ndarray, steps: int, everyone: np.ndarray | None
) -> tuple[Lengths, int]:
    """The loops of a call, and how many calls take these running members about `steps` further.

    On a GPU new lengths mean a compile, so they are rounded, and taken from the recipes of
    `everyone` in the job. On the CPU that is None.
    """
    on_cpu, sized = everyone is None, recipes if everyone is None else everyone
    batches, longest = int(sized["batches"].max()), steps
    chunks = max(1, -(-int(sized["val_rows"].max()) // val_chunk(form)))
    if not on_cpu:
        batches, chunks = bucket(batches, 8), bucket(chunks)
        longest = min(bucket(steps, 1), _GPU_MOST_STEPS)
    chunks *= form.validates
    if batches > longest:  # an epoch takes several calls, of which only the last validates
        steps_left = int((recipes["batches"] - progress["batch"]).max())
        if steps_left > longest:
            return Lengths(1, longest, 0), max(1, min(steps, steps_left - 1) // longest)
        return Lengths(1, steps_left if on_cpu else longest, chunks), 1
    epochs = max(1, min(int((recipes["pause_epoch"] - progress["epoch"]).max()), steps // batches))
    if form.patient:  # look up often enough to drop the members that stop
        epochs = min(epochs, max(1, int(recipes["patience"].max())))
    if on_cpu:
        calls = -(-epochs // MOST_EPOCHS)
        return Lengths(-(-epochs // calls), batches, chunks), calls
    each = -(-min(_GPU_FEWEST_STEPS, longest) // batches)
    return Lengths(each, batches, chunks), -(-epochs // each)
