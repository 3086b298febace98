// A file that only grows, written through shared memory so that all that was appended survives a crash.
#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>

namespace km {

class Log {
 public:
  // Throws std::system_error.
  explicit Log(std::string path);

  // The copy, which stays where it is. Throws std::system_error when the disk or the log is full.
  uint8_t* append(const void* data, size_t bytes);

  // Counts from the start of the file, so it is never 0.
  uint32_t offset_of(const void* copy) const {
    return static_cast<uint32_t>(static_cast<const uint8_t*>(copy) - memory_);
  }

 private:
  void grow(size_t bytes);

  std::mutex mutex_;
  std::string path_;
  uint8_t* memory_ = nullptr;
  size_t used_ = 0;
  size_t allocated_ = 0;
};

}  // namespace km
