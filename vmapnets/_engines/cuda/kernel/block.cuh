// Where a block finds its member, and how its threads agree on a number.

// Four floats that one instruction loads or stores.
struct alignas(16) Quad {
  float at[QUAD];
};

extern __shared__ Quad shared_memory[];

// The regions that products read: see layout.py.
struct Block {
  const Layer* layers;
  float *values, *weights;
};

STEP Header& header() { return *reinterpret_cast<Header*>(&shared_memory[0]); }
STEP const Member& member() { return header().member; }
STEP const Recipe& recipe() { return header().recipe; }
STEP const Network& network() { return header().network; }

STEP Quad& quad(float* address) { return *reinterpret_cast<Quad*>(address); }
STEP Quad quad(const float* address) { return *reinterpret_cast<const Quad*>(address); }
STEP unsigned quads(unsigned count) { return (count + QUAD - 1) / QUAD; }
STEP unsigned padded(unsigned count) { return quads(count) * QUAD; }
STEP unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }
STEP bool is_finite(float x) { return fabsf(x) < __uint_as_float(0x7f800000u); }

// Deals the numbers below `count` out among the block's threads.
#define SHARED_OUT(index, count) \
  _Pragma("unroll 1") for (unsigned index = threadIdx.x; index < (count); index += blockDim.x)

STEP float* region(unsigned which, bool is_surely_on_chip) {
  bool is_on_chip = is_surely_on_chip || which < network().regions_on_chip;
  return (is_on_chip ? shared_memory[0].at : member().off_chip) + network().starts[which];
}

template <bool ON_CHIP>
STEP Block find_regions() {
  float* values = region(VALUES, ON_CHIP);
  return {reinterpret_cast<const Layer*>(values), values, region(WEIGHTS, ON_CHIP)};
}

// The others are looked up where they are needed, which leaves six registers to the products.
STEP float* gradient_region() { return region(GRADIENT, false); }
STEP float* first_moments() { return region(MOMENTS, false); }
STEP float* second_moments() { return first_moments() + network().floats; }

// Every lane gets the same bits, since each pair adds the same two numbers.
STEP float warp_sum(float x) {
#pragma unroll
  for (unsigned apart = WARP / 2; apart > 0; apart /= 2) x += __shfl_xor_sync(~0u, x, apart);
  return x;
}

// Replaces each of `sums` by its total over the block. It is a barrier too, and there must be
// another between two calls.
template <unsigned COUNT>
STEP void block_sum(float (&sums)[COUNT]) {
  float* of_warp = header().warp_sums;
#pragma unroll
  for (unsigned i = 0; i < COUNT; ++i) {
    float sum = warp_sum(sums[i]);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP * QUAD + i] = sum;
    sums[i] = 0.0f;
  }
  __syncthreads();
#pragma unroll 1
  for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) {
#pragma unroll
    for (unsigned i = 0; i < COUNT; ++i) sums[i] += of_warp[warp * QUAD + i];
  }
}

// The block's own time limit. It decides when a launch ends, and never what is computed.
struct Timer {
  unsigned started, cycles;
};

STEP Timer start_timer(unsigned cycles) { return {(unsigned)clock64(), cycles}; }

// A barrier, so that all threads get one answer.
STEP bool has_run_out(const Timer& timer) {
  return __syncthreads_or((unsigned)clock64() - timer.started >= timer.cycles);
}
