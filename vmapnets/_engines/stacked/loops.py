"""How many epochs and steps the calls of one round take."""

from vmapnets._arrays import MEMBERS, Records
from vmapnets._engines.stacked.program import MOST_EPOCHS, Lengths, val_chunk
from vmapnets._engines.stacked.spec import ProgramSpec
from vmapnets._members.recipes import Recipes


def plan_round(
    spec: ProgramSpec, recipes: Recipes, progress: Records[MEMBERS], steps: int, most_epochs: int
) -> list[Lengths]:
    """The calls that take these running members about `steps` further."""
    batches = int(recipes["batches"].max())
    chunks = max(1, -(-int(recipes["val_rows"].max()) // val_chunk(spec))) * spec.validates
    if batches > steps:  # an epoch takes several rounds, of which only the last validates
        left = int((recipes["batches"] - progress["batch"]).max())
        return [Lengths(1, steps, 0) if left > steps else Lengths(1, left, chunks)]
    epochs = min(steps // batches, most_epochs)
    starts = range(0, epochs, MOST_EPOCHS)
    return [Lengths(min(MOST_EPOCHS, epochs - start), batches, chunks) for start in starts]
