// The sizes of a mask-packing launch, in plain C++ that the kernel and the plugin share.
#pragma once

#include <cstdint>

#include "trt_graphs_kernels.h"

namespace trt_graphs {

constexpr int kLanes = 32;  // the threads of a warp, and the bits of a word
constexpr int kWarpsPerBlock = 8;
constexpr int kBlockThreads = kWarpsPerBlock * kLanes;

static_assert(TRT_GRAPHS_MAX_NODES <= kLanes * kLanes, "each lane stores at most one word of a row");

constexpr int wordsFor(int nodes) { return (nodes + kLanes - 1) / kLanes; }

// The arguments of trt_graphs_pack_mask.
struct Packing {
    std::uint8_t const* mask;
    std::int32_t const* lengths;
    std::int32_t* output;
    int batch;
    int nodes;
    int maxNodes;
    bool packed;
    std::int64_t rows;
};

constexpr bool isValid(Packing const& p) {
    bool const sizesFit = 0 <= p.batch && p.batch <= TRT_GRAPHS_MAX_BATCH && 0 <= p.nodes && p.nodes <= p.maxNodes &&
                          1 <= p.maxNodes && p.maxNodes <= TRT_GRAPHS_MAX_NODES && 0 <= p.rows &&
                          p.rows <= INT64_MAX / kLanes;
    return sizesFit && (p.mask || p.batch == 0 || p.nodes == 0) && (p.lengths || p.batch == 0) &&
           (p.output || p.rows == 0);
}

struct Grid {
    unsigned x;  // groups of rows
    unsigned y;  // requests
};

// Never empty, since even an empty batch may have an output to clear.
constexpr Grid gridFor(Packing const& p) {
    int const groups = (p.nodes + kWarpsPerBlock - 1) / kWarpsPerBlock;
    return {static_cast<unsigned>(groups > 0 ? groups : 1), static_cast<unsigned>(p.batch > 0 ? p.batch : 1)};
}

}  // namespace trt_graphs
