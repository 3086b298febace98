// The parts of CUDA's, CUPTI's and NVTX's binary interfaces that we use, so that building needs no toolkit.
// tests/native/abi_check.cpp compares them with NVIDIA's headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace km {

using Handle = void*;

using NextRecord = int (*)(uint8_t* buffer, size_t valid_bytes, uint8_t** record);
using BufferRequested = void (*)(uint8_t** buffer, size_t* size, size_t* most_records);
using BufferCompleted = void (*)(Handle context, uint32_t stream, uint8_t* buffer, size_t size, size_t valid_bytes);

}  // namespace km
