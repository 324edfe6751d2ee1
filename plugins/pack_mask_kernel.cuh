// The mask-packing kernel. One warp packs one row: its lanes read 32 adjacent bytes, and a ballot makes them a word.
//
// Warps share nothing, so there is no shared memory, atomic or block barrier. This file includes no CUDA header,
// which lets the tests run it on the CPU as it is.
#pragma once

#include "pack_mask.h"

namespace trt_graphs {

constexpr unsigned kWholeWarp = 0xFFFFFFFFu;
constexpr int kLoadsInFlight = 4;

__device__ inline int lengthOf(Packing const& p, int request) {
    int const length = p.lengths[request];
    return length < 0 ? 0 : length > p.nodes ? p.nodes : length;
}

// The sum of the lengths before `request`, in every lane. Each warp adds them up for itself, which is cheaper than
// a second launch, and is why the batch has a limit.
__device__ inline int rowsBefore(Packing const& p, int request, int lane) {
    int sum = 0;
    for (int earlier = lane; earlier < request; earlier += kLanes) sum += lengthOf(p, earlier);
    for (int distance = kLanes / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    return sum;
}

// Bit w of the result is column 32 w + lane of the row. No load waits for a length, and they go out in fours, so a
// row of up to 128 nodes takes one trip to memory.
__device__ inline unsigned readColumns(std::uint8_t const* row, int nodes, int lane) {
    unsigned bits = 0;
    for (int first = 0; first * kLanes < nodes; first += kLoadsInFlight) {
#pragma unroll
        for (int step = 0; step < kLoadsInFlight; ++step) {
            int const column = (first + step) * kLanes + lane;
            std::uint8_t const byte = column < nodes ? row[column] : 0;
            bits |= static_cast<unsigned>(byte != 0) << (first + step);
        }
    }
    return bits;
}

// Where a row goes when requests lie back to back. Live rows fill the output from the front, and padding rows, which
// are zero, fill it from the back. So every row has exactly one writer, and none needs the total length.
__device__ inline int packedRow(Packing const& p, int request, int row, int length, int lane) {
    int const liveBefore = rowsBefore(p, request, lane);
    int const paddingBefore = request * p.nodes - liveBefore;
    return row < length ? liveBefore + row : p.batch * p.nodes - 1 - (paddingBefore + row - length);
}

// Zeroes what the output has beyond batch * nodes rows, which is usually nothing.
__device__ inline void clearSpareRows(Packing const& p, int words) {
    int const thread = (blockIdx.y * gridDim.x + blockIdx.x) * kBlockThreads + threadIdx.x;
    int const threads = gridDim.x * gridDim.y * kBlockThreads;
#pragma unroll 1
    for (std::int64_t at = p.batch * p.nodes * words + thread; at < p.rows * words; at += threads) p.output[at] = 0;
}

__global__ void __launch_bounds__(kBlockThreads) packMaskKernel(Packing const p, int const words) {
    int const request = blockIdx.y;
    int const row = blockIdx.x * kWarpsPerBlock + threadIdx.x / kLanes;
    int const lane = threadIdx.x % kLanes;

    clearSpareRows(p, words);
    if (request >= p.batch || row >= p.nodes) return;  // whole warps leave, so the ballots below are full

    int const paddedRow = request * p.nodes + row;
    int const length = lengthOf(p, request);
    unsigned const given = readColumns(p.mask + std::int64_t{paddedRow} * p.nodes, p.nodes, lane);

    unsigned mine = 0;  // lane w keeps word w, so that the row is one store
    for (int word = 0; word < words; ++word) {
        int const column = word * kLanes + lane;
        bool const sees = column == 0 || (row > 0 && (given >> word & 1u));
        unsigned const bits = __ballot_sync(kWholeWarp, sees && row < length && column < length);
        if (lane == word) mine = bits;
    }

    int const target = p.packed ? packedRow(p, request, row, length, lane) : paddedRow;
    if (target < p.rows && lane < words) p.output[target * words + lane] = static_cast<std::int32_t>(mine);
}

}  // namespace trt_graphs
