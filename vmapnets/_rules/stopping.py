"""Tracks each member's progress, and decides at the end of an epoch whether the member stops."""

import math
from typing import NamedTuple

import numpy as np

from vmapnets._rules.language import Count, Flag, Real, Xp, kind_of

# Saved files hold these numbers, so add a new status only at the end.
STATUSES = ("running", "finished", "early_stopped", "pruned", "diverged", "interrupted", "no_data")
RUNNING, FINISHED, EARLY_STOPPED, PRUNED, DIVERGED, INTERRUPTED, NO_DATA = range(len(STATUSES))


class Progress(NamedTuple):
    status: Count
    epoch: Count  # epochs completed
    batch: Count  # batches completed in this epoch
    updates: Count  # steps that changed the weights, which a batch of no weight does not
    loss_sum: Real  # the weighted loss of this epoch so far
    weight_sum: Real
    best_loss: Real  # infinite until there are best weights
    stale: Count  # epochs since the best
    kept_epoch: Count  # the best epoch, or the latest while there are no best weights
    train_loss: Real  # the training loss of the kept epoch
    val_loss: Real


PROGRESS = np.dtype([(name, kind_of(kind)) for name, kind in Progress.__annotations__.items()])


def is_active(status: Count, epoch: Count, pause_epoch: Count) -> Flag:
    """Return whether a member has steps left before it ends or pauses."""
    return (status == RUNNING) & (epoch < pause_epoch)


def is_exhausted(stale: Count, patience: Count) -> Flag:
    """Return whether a member should stop early. A `patience` of 0 turns early stopping off."""
    return (patience > 0) & (stale >= patience)


def close_epoch(
    before: Progress, closing: Flag, val_loss: Real, patience: Count, last_epoch: Count, xp: Xp
) -> tuple[Progress, Real, Flag]:
    """Return the new progress, the epoch's training loss, and whether its weights are the best.

    The progress of a member that is not `closing` its epoch stays as it is.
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
