"""What the CUDA engine's kernel takes of a card, from the compiler and the layouts alone."""

from functools import cache

from bench import nvrtc
from bench.timing import print_head, print_row
from bench.workloads import Hidden, Workload
from vmapnets._engines.cuda.layout import BlockPlan, lay_out
from vmapnets._engines.cuda.records import MOST_CHUNK, QUAD
from vmapnets._engines.cuda.shaped import block_for
from vmapnets._engines.cuda.source import OFF_CHIP, ON_CHIP, Kernel
from vmapnets._engines.cuda.work import H100, T4, Chip
from vmapnets._engines.host import round_up
from vmapnets._model.architecture import DenseArchitecture
from vmapnets._rules.losses import LOSSES

_CARDS = {"T4": (T4, 75), "H100": (H100, 90)}
_GENERAL = Kernel(ON_CHIP), Kernel(OFF_CHIP)

_built = cache(nvrtc.build)


def compiler_report() -> None:
    columns = ["target", "seconds: on chip, off chip", "registers", "bytes spilled"]
    columns += ["multiply-adds in the products' loops: on chip", "off chip"]
    print_head("The general CUDA kernel, as NVRTC builds it", columns)
    for architecture in nvrtc.ARCHITECTURES:
        builds = {kernel.name("train"): _built(architecture, kernel) for kernel in _GENERAL}
        shares = (nvrtc.multiply_add_shares(built.binary, name) for name, built in builds.items())
        print_row(
            f"sm_{architecture}",
            ", ".join(f"{built.seconds:.1f}" for built in builds.values()),
            ", ".join(str(built.usage[name].registers) for name, built in builds.items()),
            sum(usage.spilled_bytes for built in builds.values() for usage in built.usage.values()),
            *(", ".join(f"{share:.0%}" for share in each) for each in shares),
        )


def block_report(workloads: list[Workload]) -> None:
    columns = ["workload", "card", "kernel", "threads a member", "rows at a time", "shared KiB"]
    columns += ["resident members", "registers", "bytes spilled", "seconds to compile"]
    print_head("The CUDA engine's blocks", columns)
    for workload in workloads:
        by_size = sorted(workload.hidden, key=workload.flops_per_row)
        shown = {", its median": by_size[len(by_size) // 2], ", its largest": by_size[-1]}
        for which, hidden in shown.items() if len(workload.shapes) > 1 else [("", by_size[0])]:
            for name, (chip, target) in _CARDS.items():
                for block in _blocks(workload, hidden, chip):
                    print_row(workload.name + which, name, *_cells(block, target))


def _blocks(workload: Workload, hidden: Hidden, chip: Chip) -> list[BlockPlan]:
    """Return the general kernel's block, and that of a kernel for the shape if there can be one."""
    widths = workload.inputs, *hidden, workload.outputs
    batch = round_up(min(workload.batch, MOST_CHUNK), QUAD)
    shape = DenseArchitecture(widths, "relu", LOSSES["mse"], "adam"), batch
    blocks = [lay_out(*shape, chip).block]
    if len(workload.shapes) == 1 and (own := block_for(*shape, chip)):
        uses = {"SHUFFLING": workload.steps > 1, "LONG_BATCHES": workload.batch > own.chunk}
        features = [name for name, is_used in uses.items() if is_used]
        blocks.append(own._replace(kernel=own.kernel.with_features(features)))
    return blocks


def _cells(block: BlockPlan, target: int) -> tuple[object, ...]:
    built = _built(target, block.kernel)
    return (
        block.kernel.variant,
        block.threads // block.members,
        block.chunk,
        f"{block.shared_bytes / block.members / 1024:.1f}",
        block.resident * block.members,
        *built.usage[block.kernel.name("train")][:2],
        f"{built.seconds:.1f}",
    )
