// run_kernel BATCH NODES MAX_NODES PACKED ROWS: reads the lengths and the mask from standard input, and writes the
// output's words. Each tensor is a heap block of its exact size, so AddressSanitizer sees any stray access.
#include <cstdio>
#include <string>
#include <vector>

#include "pack_mask.h"

int main(int count, char** arguments) {
    if (count != 6) return 2;
    auto const number = [&](int i) { return std::stoi(arguments[i]); };
    int const batch = number(1), nodes = number(2), maxNodes = number(3), packed = number(4), rows = number(5);

    std::vector<int32_t> lengths(batch), output(rows * trt_graphs::wordsFor(maxNodes), 0x5A5A5A5A);
    std::vector<uint8_t> mask(batch * nodes * nodes);
    auto const read = [](auto& into) {
        return into.empty() || std::fread(into.data(), sizeof into[0], into.size(), stdin) == into.size();
    };
    if (!read(lengths) || !read(mask)) return 2;

    int const error = trt_graphs_pack_mask(mask.data(), lengths.data(), output.data(), batch, nodes, maxNodes, packed,
                                           rows, nullptr);
    if (!output.empty()) std::fwrite(output.data(), sizeof output[0], output.size(), stdout);
    return error;
}
