#include "log.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

namespace km {
namespace {

constexpr size_t kMostBytes = size_t{1} << 30;
constexpr size_t kLeastGrowth = size_t{1} << 20;

struct Header {
  std::array<char, 4> magic;
  uint32_t version;
  // Counts the header too. A reader may trust this many bytes at any time.
  uint64_t used;
};
constexpr Header kHeader{{'K', 'M', 'L', 'G'}, 1, sizeof(Header)};

[[noreturn]] void fail(int error, const std::string& path) {
  throw std::system_error(error, std::generic_category(), path);
}

}  // namespace

Log::Log(std::string path) : path_(std::move(path)) { append(&kHeader, sizeof kHeader); }

// The file is open only for this moment, since a program may close descriptors that it does not know.
void Log::grow(size_t bytes) {
  const size_t wanted = std::min(kMostBytes, bytes + std::max(kLeastGrowth, bytes / 2));
  // To pass the limit on file sizes would kill the program.
  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  if (bytes > wanted || wanted > limit.rlim_cur) fail(EFBIG, path_);
  const int file = open(path_.c_str(), O_RDWR | O_CLOEXEC | (memory_ == nullptr ? O_CREAT : 0), S_IRUSR | S_IWUSR);
  if (file < 0) fail(errno, path_);
  // Real blocks, because a write to a hole on a full disk is a SIGBUS.
  int error = posix_fallocate(file, static_cast<off_t>(allocated_), static_cast<off_t>(wanted - allocated_));
  if (error == 0 && memory_ == nullptr) {
    void* mapped = mmap(nullptr, kMostBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) {
      error = errno;
    } else {
      memory_ = static_cast<uint8_t*>(mapped);
    }
  }
  close(file);
  if (error != 0) fail(error, path_);
  allocated_ = wanted;
}

uint8_t* Log::append(const void* data, size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (used_ + bytes > allocated_) grow(used_ + bytes);
  uint8_t* copy = memory_ + used_;
  std::memcpy(copy, data, bytes);
  used_ += bytes;
  __atomic_store_n(&reinterpret_cast<Header*>(memory_)->used, used_, __ATOMIC_RELEASE);
  return copy;
}

}  // namespace km
