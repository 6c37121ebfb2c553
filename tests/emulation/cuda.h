// As much of CUDA as the kernel uses, for the host's compiler. Blocks run one after another.
//
// A block's threads are fibres, each of which runs until it has to wait. With REAL_THREADS they
// are threads, for the sanitizers. Only a barrier orders memory: a shuffle does not, as on a card.

#include <math.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define __builtin_assume(fact)
// So that `extern Quad shared_memory[]` declares a pointer, to exactly what the launch asked for.
#define shared_memory (*block_memory)

struct Index {
  unsigned x;
};

#ifdef REAL_THREADS
static thread_local Index threadIdx;
#else
static Index threadIdx;
#endif
static Index blockIdx, blockDim;

namespace emulation {

constexpr unsigned LANES = 32, MOST_THREADS = 1024;
constexpr unsigned KEPT_SHUFFLES = 256;  // more than one lane can be ahead of another

struct Lane {
  unsigned shuffles, barriers;
  std::atomic<uint64_t> offered[KEPT_SHUFFLES];  // the shuffle's number, and the value
};

static Lane lanes[MOST_THREADS];
static std::atomic<unsigned> arrived, opened, ended, votes[3];
static double cycles_a_nanosecond;

static void let_others_run();
static void wait_at_barrier(unsigned number);
static void wake_at_barrier();
[[noreturn]] static void fail(const char* why);

static bool barrier(bool vote) {
  const unsigned number = lanes[threadIdx.x].barriers++;
  if (vote) votes[number % 3].store(1, std::memory_order_relaxed);
  if (arrived.fetch_add(1, std::memory_order_acq_rel) + 1 == blockDim.x) {
    arrived.store(0, std::memory_order_relaxed);
    votes[(number + 1) % 3].store(0, std::memory_order_relaxed);
    opened.store(number + 1, std::memory_order_release);
    wake_at_barrier();
  }
  for (;;) {
    const bool has_lost_one = ended.load(std::memory_order_relaxed);
    if (opened.load(std::memory_order_acquire) != number) break;
    if (has_lost_one) fail("a thread has ended while another waits at a barrier");
    wait_at_barrier(number);
  }
  return votes[number % 3].load(std::memory_order_relaxed);
}

}  // namespace emulation

static void __syncthreads() { emulation::barrier(false); }
static int __syncthreads_or(int vote) { return emulation::barrier(vote); }

static float __uint_as_float(unsigned bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

static unsigned __float_as_uint(float x) {
  unsigned bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits;
}

// Offers these bits to the warp, and returns a function that waits for those of another lane.
static auto exchange(unsigned mask, uint32_t bits) {
  using namespace emulation;
  if (mask != ~0u) fail("a shuffle or a vote must be of a whole warp");
  const uint64_t number = ++lanes[threadIdx.x].shuffles;
  lanes[threadIdx.x].offered[number % KEPT_SHUFFLES].store(number << 32 | bits,
                                                           std::memory_order_relaxed);
  return [number, warp = lanes + threadIdx.x / LANES * LANES](unsigned lane) {
    if (lane >= LANES) fail("a shuffle must stay within its warp");
    const auto& offered = warp[lane].offered[number % KEPT_SHUFFLES];
    while (offered.load(std::memory_order_relaxed) >> 32 != number) let_others_run();
    return (uint32_t)offered.load(std::memory_order_relaxed);
  };
}

__attribute__((noinline)) static float __shfl_sync(unsigned mask, float x, unsigned lane) {
  return __uint_as_float(exchange(mask, __float_as_uint(x))(lane));
}

static float __shfl_xor_sync(unsigned mask, float x, unsigned apart) {
  return __shfl_sync(mask, x, threadIdx.x % emulation::LANES ^ apart);
}

__attribute__((noinline)) static unsigned __ballot_sync(unsigned mask, bool vote) {
  const auto of_lane = exchange(mask, vote);
  unsigned votes = 0;
  for (unsigned lane = 0; lane < emulation::LANES; ++lane) votes |= of_lane(lane) << lane;
  return votes;
}

template <class Value>
static Value __ldg(const Value* address) {
  return *address;
}

static unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
#define __expf expf
static float __fdividef(float a, float b) { return a / b; }

static long long clock64() {
  static const auto origin = std::chrono::steady_clock::now();
  const std::chrono::nanoseconds passed = std::chrono::steady_clock::now() - origin;
  return (long long)(passed.count() * emulation::cycles_a_nanosecond);
}
