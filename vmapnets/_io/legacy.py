"""Each upgrade changes the contents of one format version into those of the next."""

import numpy as np

from vmapnets._data.encode.scaling import no_means, spread_from_scale
from vmapnets._data.read.inputs import IS_MISSING
from vmapnets._io.values import Json
from vmapnets._settings.mlp import LATER_FIELDS
from vmapnets._state.state import with_own_loss
from vmapnets._util.arrays import Values


def _from_version_1(header: dict[str, Json], arrays: dict[str, Values]) -> None:
    mean, scale, fill = (arrays[f"scaling.x_{name}"] for name in ("mean", "scale", "fill"))
    arrays["scaling.x_spread"] = spread_from_scale(mean, scale)
    header["encodings"] = []
    arrays["scaling.level_means"], arrays["scaling.level_units"] = no_means(mean)
    is_blank = (arrays["inputs.level"] == IS_MISSING) & (fill == 1).all(axis=0)
    columns = arrays["inputs.source"][is_blank].tolist()
    header["blank"] = [j for j in columns if header["categories"][j] is None]
    for name in ("init_scale", "warmup", "numbers", "bins", "categories", "network"):
        header["settings"][name] = [LATER_FIELDS[name]]
        arrays[f"settings.{name}"] = np.zeros_like(arrays["settings.seed"])
    if header["kind"] == "study":
        arrays["best.is_last"] = np.zeros(len(arrays["scores"]), bool)
        losses = arrays["progress.train_loss"], arrays["progress.val_loss"]
        arrays["scores"] = with_own_loss(arrays["scores"], *losses)
        header["fault"], arrays["fault"] = [""], np.zeros(len(arrays["scores"]), np.int32)
        header["seen"] = {"is_complete": False, "is_redrawn": False, "chance": 0.0}
        arrays["seen"] = np.zeros(0, np.uint64)
        arrays["column_checksums"] = np.zeros(0, np.uint64)
        header["scorer"] = header["init"] = None
        if header["checkpoint"]:
            header["checkpoint"]["watched"] = 0
    else:
        header["calibrated"] = False


UPGRADES = (_from_version_1,)
VERSION = len(UPGRADES) + 1
