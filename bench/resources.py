"""What the CUDA engine's kernel takes of a card, from the compiler and the layouts alone."""

from functools import cache

from bench import nvrtc
from bench.timing import print_head, print_row
from bench.workloads import Workload
from vmapnets._engines.cuda.chip import H100, T4
from vmapnets._engines.cuda.layout import Block, lay_out
from vmapnets._engines.cuda.records import MOST_CHUNK, REGIONS, WARP
from vmapnets._members.architecture import Architecture
from vmapnets._rules.losses import LOSSES

_CARDS = {"T4": (T4, 75), "H100": (H100, 90)}
_TRAINING = ("train_on_chip", "train_off_chip")

_built = cache(nvrtc.build)


def compiler_report() -> None:
    columns = ["target", "seconds", "registers: on chip, off chip", "bytes spilled"]
    columns += ["multiply-adds in the products' loops: on chip", "off chip"]
    print_head("The CUDA engine, as NVRTC builds it", columns)
    for architecture in nvrtc.ARCHITECTURES:
        built = _built(architecture)
        shares = (nvrtc.multiply_add_shares(built.binary, kernel) for kernel in _TRAINING)
        print_row(
            f"sm_{architecture}",
            f"{built.seconds:.1f}",
            ", ".join(str(built.usage[kernel].registers) for kernel in _TRAINING),
            sum(usage.spilled_bytes for usage in built.usage.values()),
            *(", ".join(f"{share:.0%}" for share in each) for each in shares),
        )


def block_report(workloads: list[Workload]) -> None:
    columns = ["workload", "card", "threads", "registers", "shared KiB", "rows at a time"]
    print_head("The CUDA engine's blocks", [*columns, "off chip", "resident blocks (warps)"])
    for workload in workloads:
        by_size = sorted(workload.hidden, key=workload.flops_per_row)
        shown = {", its median": by_size[len(by_size) // 2], ", its largest": by_size[-1]}
        for which, hidden in shown.items() if len(workload.shapes) > 1 else [("", by_size[0])]:
            widths = workload.inputs, *hidden, workload.outputs
            architecture = Architecture(widths, "relu", LOSSES["mse"], "adam")
            for name, (chip, target) in _CARDS.items():
                block = lay_out(architecture, min(workload.batch, MOST_CHUNK), chip).block
                print_row(workload.name + which, name, *_cells(block, target))


def _cells(block: Block, target: int) -> tuple[object, ...]:
    return (
        block.threads,
        _built(target).usage[_TRAINING[not block.is_on_chip]].registers,
        f"{block.shared_bytes / 1024:.1f}",
        block.chunk,
        ", ".join(REGIONS[block.regions_on_chip :]) or "nothing",
        f"{block.resident} ({block.resident * block.threads // WARP})",
    )
