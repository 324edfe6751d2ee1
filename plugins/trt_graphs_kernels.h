/* The C interface of libtrt_graphs_kernels.so. It needs no CUDA or TensorRT header. */
#ifndef TRT_GRAPHS_KERNELS_H
#define TRT_GRAPHS_KERNELS_H

#include <stdint.h>

#define TRT_GRAPHS_MAX_BATCH 4096
#define TRT_GRAPHS_MAX_NODES 1024

#define TRT_GRAPHS_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* Packs tree masks into 32-bit words: one launch on `stream`, a cudaStream_t, with no workspace and no sync.
 *
 *   mask     [batch, nodes, nodes], a byte each; any but 0 is true
 *   lengths  [batch], clamped to 0..nodes
 *   output   [rows, ceil(max_nodes / 32)]
 *
 * All three are contiguous device memory. Column c is bit c mod 32 of word c div 32. Every live row sees column 0,
 * row 0 sees nothing else, and no row sees a column from its request's length on.
 *
 * Request b starts at row b * nodes, or, if `packed` is not 0, at the sum of the lengths before it. Every word of
 * `output` is written: a row that no request fills is zero, and what would lie past `rows` is dropped.
 *
 * Returns the launch's cudaError_t. That is cudaErrorInvalidValue if a size is negative, batch or max_nodes is over
 * its limit, max_nodes is below nodes or 1, or a tensor that is not empty is null.
 */
TRT_GRAPHS_API int trt_graphs_pack_mask(void const* mask, int32_t const* lengths, int32_t* output, int32_t batch,
                                        int32_t nodes, int32_t max_nodes, int32_t packed, int64_t rows, void* stream);

/* CUDA's description of an error that trt_graphs_pack_mask returned. */
TRT_GRAPHS_API char const* trt_graphs_error_string(int error);

#ifdef __cplusplus
}
#endif

#endif
