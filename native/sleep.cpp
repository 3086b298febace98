// For the stack sampler, which must tell a late wake-up from a long wait for the GIL. Python can time only their sum.
#include <ctime>

#include "library.h"

// Sleeps for less than a second, and returns the time at which it woke.
KM_EXPORT uint64_t km_sleep(int32_t nanoseconds) {
  const timespec length{0, nanoseconds};
  nanosleep(&length, nullptr);
  return km_now();
}
