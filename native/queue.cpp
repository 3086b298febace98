#include "queue.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

namespace {

std::atomic<km::NextRecord> step_to_next;
std::atomic<size_t> bytes_per_buffer;

std::mutex mutex;
// Not std::condition_variable, which has a destructor and needs a newer libstdc++ than some environments bring.
pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
KmBuffer* oldest = nullptr;
KmBuffer* newest = nullptr;
size_t queued = 0;
// 0 while the queue is closed.
size_t most_queued = 0;
uint64_t dropped = 0;

bool enqueue(KmBuffer* buffer) {
  const std::lock_guard lock(mutex);
  if (queued >= most_queued) return false;
  (queued++ == 0 ? oldest : newest->next) = buffer;
  newest = buffer;
  pthread_cond_broadcast(&changed);
  return true;
}

}  // namespace

void km_queue_open(km::NextRecord next_record, size_t buffer_bytes, size_t capacity) {
  km::forget_lent_buffers();
  step_to_next = next_record;
  bytes_per_buffer = buffer_bytes;
  const std::lock_guard lock(mutex);
  most_queued = capacity;
  dropped = 0;
}

void km_buffer_requested(uint8_t** data, size_t* size, size_t* most_records) {
  *most_records = 0;
  km::lend_buffer(data, size, bytes_per_buffer);
}

void km_buffer_completed(km::Handle /*context*/, uint32_t /*stream*/, uint8_t* data, size_t /*size*/,
                         size_t valid_bytes) {
  KmBuffer* buffer = km::reclaim_buffer(data, valid_bytes);
  if (buffer == nullptr || enqueue(buffer)) return;
  const size_t records = km_record_offsets(buffer, nullptr, 0);
  km_buffer_free(buffer);
  const std::lock_guard lock(mutex);
  dropped += records;
}

KmBuffer* km_queue_take(size_t backlog) {
  const std::lock_guard lock(mutex);
  while (most_queued > 0 && queued <= backlog) pthread_cond_wait(&changed, mutex.native_handle());
  if (queued == 0) return nullptr;
  KmBuffer* buffer = oldest;
  oldest = buffer->next;
  --queued;
  return buffer;
}

uint64_t km_queue_close() {
  const std::lock_guard lock(mutex);
  most_queued = 0;
  pthread_cond_broadcast(&changed);
  return dropped;
}

size_t km_record_offsets(const KmBuffer* buffer, int64_t* offsets, size_t room) {
  const km::NextRecord next_record = step_to_next;
  size_t count = 0;
  for (uint8_t* record = nullptr; next_record(buffer->data, buffer->valid_bytes, &record) == 0; ++count) {
    if (count < room) offsets[count] = record - buffer->data;
  }
  return count;
}
