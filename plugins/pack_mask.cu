// The C entry points, which trt_graphs_kernels.h describes.
#include <cuda_runtime.h>

#include "pack_mask_kernel.cuh"

int trt_graphs_pack_mask(void const* mask, int32_t const* lengths, int32_t* output, int32_t batch, int32_t nodes,
                         int32_t max_nodes, int32_t packed, int64_t rows, void* stream) {
    using namespace trt_graphs;
    auto const* bytes = static_cast<std::uint8_t const*>(mask);
    Packing packing{bytes, lengths, output, batch, nodes, max_nodes, packed != 0, rows};
    if (!isValid(packing)) return cudaErrorInvalidValue;
    if (rows == 0) return cudaSuccess;

    // Unlike <<<>>> and cudaGetLastError, this reports on this launch alone.
    Grid const grid = gridFor(packing);
    int words = wordsFor(max_nodes);
    void* arguments[] = {&packing, &words};
    return cudaLaunchKernel(packMaskKernel, dim3(grid.x, grid.y), dim3(kBlockThreads), arguments, 0,
                            static_cast<cudaStream_t>(stream));
}

char const* trt_graphs_error_string(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }
