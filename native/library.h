// What every part of the library shares.
#pragma once

#include <cstdint>

#define KM_EXPORT extern "C" __attribute__((visibility("default")))

// Nanoseconds on the clock of Python's time.time_ns. CUPTI calls this inside every traced call.
KM_EXPORT uint64_t km_now();
