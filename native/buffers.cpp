#include "buffers.h"

#include <sys/mman.h>

#include <mutex>
#include <new>
#include <utility>

namespace {

std::mutex mutex;
KmBuffer* lent = nullptr;
// CUPTI writes records inside the launch call, where each page fault counts, so a few buffers are used again.
constexpr int kMostSpare = 4;
KmBuffer* spare = nullptr;
int spare_count = 0;
// Lent with a size of 0 when memory runs out, so that CUPTI drops records and counts them.
uint64_t no_room;

KmBuffer* allocate(size_t bytes) {
  if (const std::lock_guard lock(mutex); spare != nullptr && spare->mapped_bytes == bytes) {
    --spare_count;
    return std::exchange(spare, spare->next);
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  madvise(memory, bytes, MADV_HUGEPAGE);
  return new (memory) KmBuffer{static_cast<uint8_t*>(memory) + sizeof(KmBuffer), 0, bytes, nullptr};
}

}  // namespace

void km::lend_buffer(uint8_t** data, size_t* size, size_t bytes) {
  KmBuffer* buffer = allocate(bytes);
  *data = buffer != nullptr ? buffer->data : reinterpret_cast<uint8_t*>(&no_room);
  *size = buffer != nullptr ? bytes - sizeof(KmBuffer) : 0;
  if (buffer != nullptr) {
    const std::lock_guard lock(mutex);
    buffer->next = std::exchange(lent, buffer);
  }
}

KmBuffer* km::reclaim_buffer(const uint8_t* data, size_t valid_bytes) {
  const std::lock_guard lock(mutex);
  for (KmBuffer** link = &lent; *link != nullptr; link = &(*link)->next) {
    if (KmBuffer* buffer = *link; buffer->data == data) {
      *link = buffer->next;
      buffer->next = nullptr;
      buffer->valid_bytes = valid_bytes;
      return buffer;
    }
  }
  return nullptr;
}

void km::forget_lent_buffers() {
  const std::lock_guard lock(mutex);
  lent = nullptr;
}

bool km_buffers_lent() {
  const std::lock_guard lock(mutex);
  return lent != nullptr;
}

void km_buffer_free(KmBuffer* buffer) {
  if (const std::lock_guard lock(mutex); spare_count < kMostSpare) {
    ++spare_count;
    buffer->next = std::exchange(spare, buffer);
    return;
  }
  munmap(buffer, buffer->mapped_bytes);
}
