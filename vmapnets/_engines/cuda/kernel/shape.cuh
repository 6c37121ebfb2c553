// The shape of a member's network is data in the general kernel, and a constant in a kernel that
// was compiled for it. The other files read the shape only through what is defined here.

// A quad is four floats that one instruction loads or stores.
struct alignas(16) Quad {
  float at[QUAD];
};

extern __shared__ Quad shared_memory[];

// This unrolls a loop whose length is a constant in every kernel.
#define EACH(index, count) _Pragma("unroll") for (unsigned index = 0; index < (count); ++index)
#define INLINED __attribute__((always_inline))

STEP constexpr unsigned quads(unsigned count) { return (count + QUAD - 1) / QUAD; }
STEP constexpr unsigned padded(unsigned count) { return quads(count) * QUAD; }
STEP constexpr unsigned least(unsigned a, unsigned b) { return a < b ? a : b; }

// Returns whether any member of this kernel uses the feature. The general kernel has them all.
STEP constexpr bool may_use(unsigned feature) { return FEATURES >> feature & 1; }

// The teams of a block have a header each, at the start of its shared memory.
STEP Header& header() {
  return reinterpret_cast<Header*>(&shared_memory[0])[IN_REGISTERS ? threadIdx.x / TEAM : 0];
}

#if IS_SHAPED

STEP constexpr Network network() { return NETWORK; }
STEP constexpr unsigned team_size() { return TEAM; }

STEP constexpr Layer layer_of(const Layer*, unsigned number) {
  constexpr Layer layers[] = LAYERS;
  return layers[number];
}

// Calls visit(number) for the first `count` layers. Recursion makes the number a constant before
// the compiler decides how to unroll the loops inside.
template <unsigned NUMBER = 0, class Visit>
STEP void each_layer(unsigned count, Visit visit) {
  if (NUMBER < count) visit(NUMBER);
  if constexpr (NUMBER + 1 < network().depth) each_layer<NUMBER + 1>(count, visit);
}

// Loops over a row's outputs are unrolled, so that an array of them can stay in registers.
constexpr int UNROLLED_OUTPUTS = IN_REGISTERS ? network().outputs : QUAD;

#else

STEP const Network& network() { return header().network; }
STEP unsigned team_size() { return blockDim.x; }
STEP Layer layer_of(const Layer* layers, unsigned number) { return layers[number]; }

template <class Visit>
STEP void each_layer(unsigned count, Visit visit) {
#pragma unroll 1
  for (unsigned number = 0; number < count; ++number) visit(number);
}

constexpr int UNROLLED_OUTPUTS = 1;

#endif

struct Quotient {
  unsigned whole, rest;
};

// A card has no integer division. Where the divisor is data, its inverse comes from the host.
STEP Quotient divide(unsigned x, const Divisor& by) {
  if (IS_SHAPED) return {x / by.value, x % by.value};
  const unsigned whole = __umulhi(x, by.inverse), rest = x - whole * by.value;  // at most 1 short
  return {whole + (rest >= by.value), least(rest, rest - by.value)};
}
