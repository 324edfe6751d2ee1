// The C interface of trt_graphs_kernels.h, served by the real kernel source running on the CPU.
//
// Each lane is a fiber. It runs to its next warp primitive and waits there until all 32 have come, as on a GPU.
// Every launch runs twice, with the warps in opposite orders, so that two writers of one word show as a difference.
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "pack_mask.h"

namespace {

using trt_graphs::kLanes;
using Values = std::array<unsigned, kLanes>;

struct Lane {
    ucontext_t context;
    bool finished;
    alignas(16) char stack[32 * 1024];
};

trt_graphs::Grid gridDim, blockIdx, threadIdx;
trt_graphs::Packing launched;
ucontext_t scheduler;
std::array<Lane, kLanes> lanes;
Values offered, exchanged;

void require(bool condition, char const* fault) {
    if (condition) return;
    std::fprintf(stderr, "emulator: %s\n", fault);
    std::abort();
}

// Gives `value` to the warp, and returns what every lane gave.
Values const& exchange(unsigned members, unsigned value) {
    require(members == ~0u, "only primitives over a whole warp are emulated");
    unsigned const lane = threadIdx.x % kLanes;
    offered[lane] = value;
    swapcontext(&lanes[lane].context, &scheduler);
    return exchanged;
}

unsigned __ballot_sync(unsigned members, bool vote) {
    Values const& votes = exchange(members, vote);
    unsigned bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) bits |= votes[lane] << lane;
    return bits;
}

int __shfl_xor_sync(unsigned members, int value, int distance) {
    Values const& values = exchange(members, value);
    return values.at((threadIdx.x % kLanes) ^ distance);
}

}  // namespace

#define __global__
#define __device__
#define __launch_bounds__(threads)
#include "pack_mask_kernel.cuh"

namespace {

// A fiber serves the same lane of one warp after another.
void runLane() {
    for (;;) {
        trt_graphs::packMaskKernel(launched, trt_graphs::wordsFor(launched.maxNodes));
        Lane& lane = lanes[threadIdx.x % kLanes];
        lane.finished = true;
        swapcontext(&lane.context, &scheduler);
    }
}

void startLane(Lane& lane) {
    getcontext(&lane.context);
    lane.context.uc_stack = {lane.stack, 0, sizeof lane.stack};
    makecontext(&lane.context, runLane, 0);
    lane.context.uc_stack = {};  // or AddressSanitizer would wipe its record of the stack at every switch
}

void runWarp(unsigned warp) {
    unsigned const block = warp / trt_graphs::kWarpsPerBlock;
    blockIdx = {block % gridDim.x, block / gridDim.x};
    for (int finished = 0; finished < kLanes; exchanged = offered) {
        for (unsigned lane = 0; lane < kLanes; ++lane) {
            threadIdx.x = warp % trt_graphs::kWarpsPerBlock * kLanes + lane;
            lanes[lane].finished = false;
            swapcontext(&scheduler, &lanes[lane].context);
            finished += lanes[lane].finished;
        }
        require(finished == 0 || finished == kLanes, "some lanes left while others wait at a warp primitive");
    }
}

}  // namespace

int trt_graphs_pack_mask(void const* mask, int32_t const* lengths, int32_t* output, int32_t batch, int32_t nodes,
                         int32_t max_nodes, int32_t packed, int64_t rows, void* /*stream*/) {
    launched = {static_cast<uint8_t const*>(mask), lengths, output, batch, nodes, max_nodes, packed != 0, rows};
    if (!trt_graphs::isValid(launched)) return 1;
    gridDim = trt_graphs::gridFor(launched);
    require(gridDim.x > 0 && gridDim.y > 0 && gridDim.y <= 65535, "CUDA would refuse this grid");
    for (Lane& lane : lanes) startLane(lane);

    unsigned const warps = gridDim.x * gridDim.y * trt_graphs::kWarpsPerBlock;
    for (unsigned warp = 0; warp < warps; ++warp) runWarp(warp);
    std::vector<int32_t> const forwards(output, output + rows * trt_graphs::wordsFor(max_nodes));
    for (unsigned warp = warps; warp-- > 0;) runWarp(warp);
    require(std::equal(forwards.begin(), forwards.end(), output), "the result depends on the order of the warps");
    return 0;
}

char const* trt_graphs_error_string(int /*error*/) { return "the emulator refuses these arguments"; }
