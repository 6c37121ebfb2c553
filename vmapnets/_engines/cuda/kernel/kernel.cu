// The CUDA engine's kernels. A block of threads takes one member through many steps.
//
// Every sum has a fixed order and there are no atomics, so a call repeats bit for bit. Threads
// learn of each other's work only through barriers and shuffles: a warp need not move as one.

#define RULE static __device__ __forceinline__
#define STEP static __device__ __forceinline__

#include "generated.h"  // constants, records, rules and hashes: see source.py

#include "block.cuh"
#include "transfer.cuh"
#include "gather.cuh"
#include "products.cuh"
#include "passes.cuh"
#include "losses.cuh"
#include "update.cuh"
#include "train.cuh"
#include "judge.cuh"

// The bounds leave each thread 128 registers. A block ends once it has run for `cycles`.
#define KERNEL extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)

// With values and weights known to be in shared memory, products use its shorter addresses. Most
// calls need only these two kernels, and so the host compiles one pair at a time.
#ifndef ONLY_OFF_CHIP
KERNEL train_on_chip(const Member* members, unsigned cycles) {
  train<true>(members[blockIdx.x], cycles);
}

KERNEL judge_on_chip(const Member* members, unsigned cycles) {
  judge<true>(members[blockIdx.x], cycles);
}
#endif

#ifndef ONLY_ON_CHIP
KERNEL train_off_chip(const Member* members, unsigned cycles) {
  train<false>(members[blockIdx.x], cycles);
}

KERNEL judge_off_chip(const Member* members, unsigned cycles) {
  judge<false>(members[blockIdx.x], cycles);
}
#endif
