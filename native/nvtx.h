// The NVTX ranges that are open on each thread.
#pragma once

#include <cstdint>

namespace km {

// The offset of the calling thread's innermost open range in the journal's ranges, or 0.
uint32_t innermost_range();
// Writes the ranges that were opened before the journal was.
void write_open_ranges();

}  // namespace km
