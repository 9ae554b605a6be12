// Enough of CUDA to run wmrt's kernels on a CPU. Each thread of a block is a fiber that runs until its next
// barrier, in ascending or descending order, so a missing barrier gives wrong results in one of the two.
#include <ucontext.h>

#include <bit>
#include <cmath>
#include <cstdlib>
#include <functional>
#include <utility>
#include <vector>

#define __global__
#define __device__ static
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

namespace host {
constexpr size_t STACK = 64 * 1024, MOST_THREADS = 1024;
static ucontext_t scheduler, fibers[MOST_THREADS];
static char* stacks[MOST_THREADS];
static bool finished[MOST_THREADS];
static float lanes[2][MOST_THREADS];
static unsigned shuffles[MOST_THREADS];
static std::function<void()> body;

static void enter() {
    body();
    finished[threadIdx.x] = true;
}

static void run_block(bool descending) {
    for (unsigned t = 0; t < blockDim.x; ++t) {
        if (!stacks[t]) stacks[t] = static_cast<char*>(malloc(STACK));
        getcontext(&fibers[t]);
        fibers[t].uc_stack = {.ss_sp = stacks[t], .ss_flags = 0, .ss_size = STACK};
        fibers[t].uc_link = &scheduler;
        makecontext(&fibers[t], enter, 0);
        finished[t] = false, shuffles[t] = 0;
    }
    for (bool running = true; running;) {
        running = false;
        for (unsigned turn = 0; turn < blockDim.x; ++turn) {
            const unsigned t = threadIdx.x = descending ? blockDim.x - 1 - turn : turn;
            if (!finished[t]) swapcontext(&scheduler, &fibers[t]);
            running |= !finished[t];
        }
    }
}

// `arguments` points at each argument, as for cuLaunchKernel.
template <class... Types>
void launch(void (*kernel)(Types...), unsigned blocks, unsigned threads, void** arguments, bool descending) {
    body = [=] {
        [&]<size_t... I>(std::index_sequence<I...>) {
            kernel(*static_cast<Types*>(arguments[I])...);
        }(std::index_sequence_for<Types...>{});
    };
    gridDim.x = blocks, blockDim.x = threads;
    for (unsigned turn = 0; turn < blocks; ++turn) {
        blockIdx.x = descending ? blocks - 1 - turn : turn;
        run_block(descending);
    }
}
}  // namespace host

#define LAUNCHER(kernel)                                                                                   \
    extern "C" void launch_##kernel(unsigned blocks, unsigned threads, void** arguments, int descending) { \
        host::launch(kernel, blocks, threads, arguments, descending);                                      \
    }

static void __syncthreads() { swapcontext(&host::fibers[threadIdx.x], &host::scheduler); }

static float __shfl_xor_sync(unsigned, float value, int distance) {
    float* lanes = host::lanes[host::shuffles[threadIdx.x]++ % 2];  // a slower thread may still read the other
    lanes[threadIdx.x] = value;
    __syncthreads();
    return lanes[threadIdx.x ^ distance];
}

static unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}

static unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
