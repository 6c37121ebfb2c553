"""How far a member has come, and what the end of an epoch makes of that."""

import math
from typing import NamedTuple

import numpy as np

from vmapnets._rules.language import Count, Flag, Real, Xp, kind_of

# Files hold these numbers: add to the end only.
STATUSES = ("running", "finished", "early_stopped", "pruned", "diverged", "interrupted", "no_data")
RUNNING, FINISHED, EARLY_STOPPED, PRUNED, DIVERGED, INTERRUPTED, NO_DATA = range(len(STATUSES))


class Progress(NamedTuple):
    status: Count
    epoch: Count  # epochs completed
    batch: Count  # batches completed in this epoch
    updates: Count  # steps that changed the weights, which a batch of no weight does not
    loss_sum: Real  # of this epoch so far
    weight_sum: Real
    best_loss: Real  # infinite until there are best weights
    stale: Count  # epochs since the best
    kept_epoch: Count
    train_loss: Real  # of the kept epoch
    val_loss: Real


PROGRESS = np.dtype([(name, kind_of(kind)) for name, kind in Progress.__annotations__.items()])


def is_active(status: Count, epoch: Count, pause_epoch: Count) -> Flag:
    """Whether a member has steps left before its end or its pause."""
    return (status == RUNNING) & (epoch < pause_epoch)


def is_exhausted(stale: Count, patience: Count) -> Flag:
    """A `patience` of 0 is none."""
    return (patience > 0) & (stale >= patience)


def close_epoch(
    before: Progress, closing: Flag, val_loss: Real, patience: Count, last_epoch: Count, xp: Xp
) -> tuple[Progress, Real, Flag]:
    """The progress afterwards, the epoch's training loss, and whether its weights are the best.

    A member that is not `closing` stays as it is.
    """
    epoch, train_loss = before.epoch + 1, before.loss_sum / before.weight_sum
    is_patient = closing & (patience > 0)
    is_best = is_patient & (val_loss < before.best_loss)
    is_kept = closing & (is_best | (before.best_loss == math.inf))
    stale = xp.where(is_best, 0, xp.where(is_patient, before.stale + 1, before.stale))
    status = xp.where(closing & is_exhausted(stale, patience), EARLY_STOPPED, before.status)
    after = Progress(
        status=xp.where(closing & (epoch >= last_epoch), FINISHED, status),
        epoch=xp.where(closing, epoch, before.epoch),
        batch=xp.where(closing, 0, before.batch),
        updates=before.updates,
        loss_sum=xp.where(closing, 0.0, before.loss_sum),
        weight_sum=xp.where(closing, 0.0, before.weight_sum),
        best_loss=xp.where(is_best, val_loss, before.best_loss),
        stale=stale,
        kept_epoch=xp.where(is_kept, epoch, before.kept_epoch),
        train_loss=xp.where(is_kept, train_loss, before.train_loss),
        val_loss=xp.where(is_kept, val_loss, before.val_loss),
    )
    return after, train_loss, is_best
