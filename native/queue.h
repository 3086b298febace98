// The queue between CUPTI and the Python thread that decodes a km.profile().
//
// CUPTI calls for a buffer from inside a launch, holding a lock. A Python callback would wait there for the GIL, and
// deadlock with any thread that makes a CUDA call while holding it.
#pragma once

#include "buffers.h"

// While `capacity` buffers wait, the records of any further one are dropped and counted.
KM_EXPORT void km_queue_open(km::NextRecord next_record, size_t buffer_bytes, size_t capacity);
KM_EXPORT void km_buffer_requested(uint8_t** data, size_t* size, size_t* most_records);
KM_EXPORT void km_buffer_completed(km::Handle context, uint32_t stream, uint8_t* data, size_t size, size_t valid_bytes);
// Waits until more than `backlog` buffers are queued, or the queue is closed. Null once it is closed and empty.
KM_EXPORT KmBuffer* km_queue_take(size_t backlog);
// Returns the number of records that were dropped.
KM_EXPORT uint64_t km_queue_close();
// Writes where each record begins, for up to `room` of them, and returns how many there are.
KM_EXPORT size_t km_record_offsets(const KmBuffer* buffer, int64_t* offsets, size_t room);
