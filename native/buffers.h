// Memory for CUPTI's activity records.
#pragma once

#include "library.h"
#include "nvidia_abi.h"

// The start of one mapping. CUPTI's records follow it.
struct alignas(64) KmBuffer {
  uint8_t* data;
  size_t valid_bytes;
  size_t mapped_bytes;
  KmBuffer* next;
};

namespace km {

// Never gives a null buffer, which crashes CUPTI before 12.9.
void lend_buffer(uint8_t** data, size_t* size, size_t bytes);
// Null for a buffer that we did not lend, such as one that an earlier profiler left with CUPTI.
KmBuffer* reclaim_buffer(const uint8_t* data, size_t valid_bytes);
// Gives up on those that CUPTI holds, which it has handed to another profiler.
void forget_lent_buffers();

}  // namespace km

// Whether CUPTI holds a buffer. It keeps one until the GPU has finished all the work that is recorded in it.
KM_EXPORT bool km_buffers_lent();
KM_EXPORT void km_buffer_free(KmBuffer* buffer);
