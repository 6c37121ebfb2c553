// These helpers let the threads of a team find their member, share out work and agree on a number.
//
// Teams that share a warp may be at different points of their training, but a shuffle or a barrier
// needs the whole warp. So a team goes through whatever `any_team` needs, and ignores the result.

STEP const Member& member() { return header().member; }
STEP const Recipe& recipe() { return header().recipe; }

STEP unsigned rank() {
  __builtin_assume(threadIdx.x < BLOCK_THREADS);
  return IN_REGISTERS ? threadIdx.x % TEAM : threadIdx.x;
}

STEP Quad quad(const float* address) { return *reinterpret_cast<const Quad*>(address); }
STEP void store(float* address, const Quad& it) { *reinterpret_cast<Quad*>(address) = it; }
STEP float square(float x) { return x * x; }
STEP bool is_finite(float x) { return fabsf(x) < __uint_as_float(0x7f800000u); }

// A pointer that was read from a record could point anywhere. This tells the compiler that it is
// not into shared memory, so that accesses through it need not keep their order with those.
template <class Value>
STEP Value* in_global(Value* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// Deals the numbers below `count` out among the team's threads.
#define SHARED_OUT(index, count) \
  _Pragma("unroll 1") for (unsigned index = rank(); index < (count); index += team_size())

template <class Record>
STEP void copy_record(Record& to, const Record& from) {
  SHARED_OUT(word, sizeof(Record) / sizeof(unsigned)) {
    reinterpret_cast<unsigned*>(&to)[word] = reinterpret_cast<const unsigned*>(&from)[word];
  }
}

STEP void fill_header(const Member& given) {
  copy_record(header().member, given);
  copy_record(header().recipe, *given.recipe);
  copy_record(header().progress, *given.progress);
  if (!IS_SHAPED) copy_record(header().network, *given.network);
  __syncthreads();
}

// Returns whether `is_so` in any team of the warp. It must be the same in all threads of a team.
STEP bool any_team(bool is_so) { return IN_REGISTERS ? __ballot_sync(~0u, is_so) != 0 : is_so; }

// Returns whether `is_so` in any thread of the team. If the team is a block, this is a barrier too.
STEP bool any_thread(bool is_so) {
  if (!IN_REGISTERS) return __syncthreads_or(is_so);
  const unsigned lanes_of_the_team = (1u << TEAM % WARP) - 1;
  return (__ballot_sync(~0u, is_so) >> (threadIdx.x - rank())) & lanes_of_the_team;
}

// Adds up a number over groups of LANES lanes. Every lane of a group gets the same bits, since each
// pair adds the same two numbers.
template <unsigned LANES, unsigned NEAREST = 1>
STEP float lane_sum(float x) {
#pragma unroll
  for (unsigned apart = NEAREST; apart < LANES; apart *= 2) x += __shfl_xor_sync(~0u, x, apart);
  return x;
}

// Adds up LANES * EACH_KEEPS numbers over groups of LANES lanes. A lane gets only its own share of
// the totals, at the front of `sums`, which takes far fewer shuffles than to get them all.
template <unsigned LANES, unsigned EACH_KEEPS>
STEP void sum_and_deal(float* sums) {
  if constexpr (LANES > 1) {
    constexpr unsigned HALF = LANES / 2 * EACH_KEEPS;
    const bool is_upper = threadIdx.x & LANES / 2;
    EACH(i, HALF) {
      const float low = sums[i], high = sums[HALF + i];
      sums[i] = (is_upper ? high : low) + __shfl_xor_sync(~0u, is_upper ? low : high, LANES / 2);
    }
    sum_and_deal<LANES / 2, EACH_KEEPS>(sums);
  }
}

// Returns the totals of three numbers over the team. In a block this is a barrier, and there must
// be another barrier between two calls.
STEP Quad team_sum(Quad sums) {
  if constexpr (TEAM <= WARP) {
    if (!IN_REGISTERS) __syncthreads();
    EACH(i, QUAD - 1) sums.at[i] = lane_sum<TEAM>(sums.at[i]);
    return sums;
  }
  // The warps' sums follow the header.
  float* of_warps = reinterpret_cast<float*>(&header() + 1);
  sum_and_deal<QUAD, 1>(sums.at);
  const float own = lane_sum<WARP, QUAD>(sums.at[0]);
  if (rank() % WARP < QUAD) of_warps[rank() / WARP * QUAD + rank() % WARP] = own;
  __syncthreads();
  sums = quad(of_warps);
#pragma unroll(IS_SHAPED ? QUAD : 1)
  for (unsigned warp = 1; warp < team_size() / WARP; ++warp) {
    const Quad more = quad(of_warps + warp * QUAD);
    EACH(i, QUAD) sums.at[i] += more.at[i];
  }
  return sums;
}

// The timer is a block's time limit. It decides when a launch ends, and never what is computed.
struct Timer {
  unsigned started, cycles;
};

STEP Timer start_timer(unsigned cycles) { return {(unsigned)clock64(), cycles}; }

// This is a barrier, so that all threads get one answer.
STEP bool has_run_out(const Timer& timer) {
  return __syncthreads_or((unsigned)clock64() - timer.started >= timer.cycles);
}
