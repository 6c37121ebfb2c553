// The CUDA engine's kernels. A team of threads takes one member through many steps.
//
// A team is a whole block, which keeps its network in shared memory, or a few lanes of a warp,
// which keep theirs in registers. Each kind has its own passes, and all else serves both.
//
// Every sum has a fixed order and there are no atomics, so a call repeats bit for bit. Threads see
// each other's work only through barriers and shuffles: a warp need not run in lockstep.

#define RULE static __device__ __forceinline__
#define STEP static __device__ __forceinline__

#include "functions.cuh"
#include "generated.h"  // constants, records, rules, hashes and the shape: see source.py

#include "shape.cuh"
#include "team.cuh"
#include "rows.cuh"
#include "losses.cuh"
#include "update.cuh"

#if IN_REGISTERS
#include "registers.cuh"
#else
#include "block/memory.cuh"
#include "block/gather.cuh"
#include "block/products.cuh"
#include "block/passes.cuh"
#include "block/gradient.cuh"
#endif

#include "train.cuh"

// A block ends once it has run for `cycles`.
#define KERNEL extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, RESIDENT_BLOCKS)

KERNEL NAMED(train)(const Member* members, unsigned count, unsigned cycles) {
  train_member(members, count, cycles);
}

// The work that is done once in a call is not worth compiling for a shape.
#if !IS_SHAPED
#include "block/judge.cuh"

KERNEL NAMED(judge)(const Member* members, unsigned, unsigned cycles) {
  judge_member(members[blockIdx.x], cycles);
}

KERNEL NAMED(to_pairs)(const Doubles* pieces, unsigned, unsigned) { to_pairs(pieces[blockIdx.x]); }
#endif
