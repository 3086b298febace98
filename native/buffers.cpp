#include "buffers.h"

#include <sys/mman.h>

#include <mutex>
#include <new>

namespace {

std::mutex mutex;
KmBuffer* lent = nullptr;
// Lent with a size of 0 when memory runs out, so that CUPTI drops records and counts them.
uint64_t no_room;

}  // namespace

void km::lend_buffer(uint8_t** data, size_t* size, size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    *data = reinterpret_cast<uint8_t*>(&no_room);
    *size = 0;
    return;
  }
  // CUPTI writes records inside the launch call, where each page fault would count.
  madvise(memory, bytes, MADV_HUGEPAGE);
  *data = static_cast<uint8_t*>(memory) + sizeof(KmBuffer);
  *size = bytes - sizeof(KmBuffer);
  auto* buffer = new (memory) KmBuffer{*data, 0, bytes, nullptr};
  const std::lock_guard lock(mutex);
  buffer->next = lent;
  lent = buffer;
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

bool km_buffers_lent() {
  const std::lock_guard lock(mutex);
  return lent != nullptr;
}

void km_buffer_free(KmBuffer* buffer) { munmap(buffer, buffer->mapped_bytes); }
