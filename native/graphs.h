// Follows how a program makes, changes and launches its graphs.
#pragma once

#include "nvidia.h"

namespace km {

// Subscribes to CUPTI, and returns the subscription. Both arguments must live for good. Throws.
Handle follow_graphs(const Cupti& cupti, const Driver& driver);

}  // namespace km
