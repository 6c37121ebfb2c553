// Runs a launch. It follows the kernel's source, and `cupy.py` calls it.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif
#ifdef REAL_THREADS
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>
#else
#include <setjmp.h>
#include <ucontext.h>
#endif

Quad shared_memory[];

namespace emulation {

using Kernel = void (*)(const void*, unsigned, unsigned);

static Kernel kernel;
static const void* records;
static unsigned count, cycles;

static void fail(const char* why) {
  std::fprintf(stderr, "Emulated CUDA: %s.\n", why);
  std::abort();
}

// CuPy compiles so that denormal numbers count as zero.
struct WithoutDenormals {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  WithoutDenormals() { _mm_setcsr(before | 0x8040); }
  ~WithoutDenormals() { _mm_setcsr(before); }
#endif
};

static void run_thread() {
  kernel(records, count, cycles);
  ended.fetch_add(1, std::memory_order_relaxed);
}

#ifdef REAL_THREADS

static void let_others_run() { std::this_thread::yield(); }

// Threads sleep at a barrier, so that the cores go to those with work. The sanitizers do not see
// a futex, so it orders nothing for them. A sleeper looks up now and then for a thread that ended.
static void wait_at_barrier(unsigned number) {
  const timespec longest = {0, 100'000'000};
  syscall(SYS_futex, &opened, FUTEX_WAIT_PRIVATE, number, &longest);
}

static void wake_at_barrier() { syscall(SYS_futex, &opened, FUTEX_WAKE_PRIVATE, MOST_THREADS); }

static void run_block() {
  std::vector<std::thread> threads;
  for (unsigned x = 0; x < blockDim.x; ++x) {
    threads.emplace_back([x] { threadIdx.x = x, run_thread(); });
  }
  for (auto& thread : threads) thread.join();
}

#else

// A context starts a fibre. Switching by `_longjmp` afterwards spares a system call each time.
constexpr size_t STACK_BYTES = 1 << 16;
static jmp_buf places[MOST_THREADS], home;
static unsigned made;
static bool is_backwards;  // blocks alternate, so that no order of threads is relied on

static void switch_to(jmp_buf from, unsigned next) {
  if (!_setjmp(from)) threadIdx.x = next, _longjmp(places[next], 1);
}

static void let_others_run() {
  const unsigned x = threadIdx.x, last = blockDim.x - 1;
  switch_to(places[x], is_backwards ? (x ? x - 1 : last) : (x == last ? 0 : x + 1));
}

static void wait_at_barrier(unsigned) { let_others_run(); }
static void wake_at_barrier() {}

// A fibre lives on from block to block. Between them it waits at the top of this loop.
static bool is_due[MOST_THREADS];

static void fibre() {
  if (!_setjmp(places[made++])) _longjmp(home, 1);
  for (;;) {
    if (is_due[threadIdx.x]) run_thread(), is_due[threadIdx.x] = false;
    if (ended.load(std::memory_order_relaxed) < blockDim.x) {
      let_others_run();
    } else if (!_setjmp(places[threadIdx.x])) {
      _longjmp(home, 1);
    }
  }
}

static void make_fibre() {
  static ucontext_t context;
  getcontext(&context);
  // Stacks of uneven lengths keep their tops in different sets of the cache.
  context.uc_stack.ss_size = STACK_BYTES + made % 64 * 320;
  context.uc_stack.ss_sp = std::malloc(context.uc_stack.ss_size);
  makecontext(&context, fibre, 0);
  if (!_setjmp(home)) setcontext(&context);
}

static void run_block() {
  while (made < blockDim.x) make_fibre();
  std::fill_n(is_due, blockDim.x, true);
  is_backwards = !is_backwards;
  WithoutDenormals flushing;
  switch_to(home, is_backwards ? blockDim.x - 1 : 0);
}

#endif

}  // namespace emulation

// `at_once` blocks would run side by side on the card. The clock is as much faster, so that a
// launch lasts as long as it would there.
extern "C" void launch(emulation::Kernel kernel, unsigned blocks, unsigned threads,
                       unsigned shared_bytes, const void* records, unsigned count,
                       unsigned cycles, unsigned at_once) {
  emulation::kernel = kernel, emulation::records = records;
  emulation::count = count, emulation::cycles = cycles;
  emulation::cycles_a_nanosecond = 1.5 * at_once;
  blockDim.x = threads;
  void* memory = std::aligned_alloc(alignof(Quad), shared_bytes);
  block_memory = static_cast<decltype(block_memory)>(memory);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    std::memset(memory, 0xff, shared_bytes);  // NaN, or an absurd count
    std::memset(static_cast<void*>(emulation::lanes), 0, threads * sizeof(emulation::Lane));
    emulation::arrived = emulation::opened = emulation::ended = emulation::votes[0] = 0;
    emulation::run_block();
  }
  std::free(memory);
}
