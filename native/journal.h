// What the library records in a program that it was injected into: a folder of logs, one folder for each process.
// kernelmark.record.journal reads it.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

#include "log.h"

namespace km {

struct RangeEntry {
  uint64_t start;
  // 0 while the range is open.
  uint64_t end;
  uint32_t thread;
  uint32_t name;
  uint64_t parent;
};

// After each kind, what its fields hold. A node is known by its handle, and a kernel is its name, grid and block.
enum class EventKind : uint32_t {
  kProcess,   // id: the process; other: the time; type: CUPTI's version
  kDriver,    // type: its version; id: the process's rank + 1, or 0
  kDevice,    // id; name
  kCallName,  // type: the record kind; id: the callback; name
  kFinished,  // id: the number of dropped records; type: whether work was still on the GPU

  kNodeMade,    // id: the node; range
  kNodeCopied,  // id: the node; other: the original

  // These three describe a graph, just before the event that uses it.
  kNode,     // id: the node; type; its kernel; other: its graph's number << 32 | the id that it has in replays
  kEdge,     // id: the source; other: the target
  kPairing,  // id: the node; type; its kernel; other: the id of the executable's node that takes its place

  // In these, id is the executable.
  kInstantiated,
  kUpdated,      // type: 1 for the whole graph, 0 for a child graph
  kKernelSet,    // other: the node; range; the kernel
  kNodeEnabled,  // other: the node; type: whether it is
  kLaunched,     // other: the correlation
};

struct Event {
  EventKind kind;
  uint32_t type = 0;
  uint64_t id = 0;
  uint64_t other = 0;
  uint32_t range = 0;
  uint32_t name = 0;
  std::array<uint32_t, 3> grid{};
  std::array<uint32_t, 3> block{};
};

// Names and ranges are given by their offsets in their logs, and 0 is none. Any method may throw.
class Journal {
 public:
  explicit Journal(const std::string& folder);

  uint32_t intern(std::string_view text);
  RangeEntry* add_range(uint64_t start, uint32_t thread, std::string_view name, const RangeEntry* parent);
  uint32_t offset_of(const RangeEntry* range) const { return range == nullptr ? 0 : ranges_.offset_of(range); }
  void add(const Event& event) { add(&event, 1); }
  // No other thread's event comes between these.
  void add(const Event* events, size_t count) { events_.append(events, count * sizeof(Event)); }
  void add_gpu_records(const void* records, size_t bytes) { gpu_.append(records, bytes); }
  void add_call_records(const void* records, size_t bytes) { calls_.append(records, bytes); }

 private:
  Log text_;
  Log ranges_;
  Log gpu_;
  Log calls_;
  Log events_;
  std::mutex mutex_;
  std::unordered_map<std::string_view, uint32_t> interned_;
};

// Python processes are left to kernelmark's own code in them, until that says otherwise.
bool is_exempt();

// A process has one journal at most, which is never destroyed.
void begin_journal(const std::string& folder);
void end_journal();
bool journal_has_ended();
Journal* open_journal();
// Warns once and ends the journal, because labels could be wrong after a gap in it. The program goes on.
void give_up(const char* cause);

template <typename Action>
void with_journal(const Action& action) {
  try {
    if (Journal* journal = open_journal()) action(*journal);
  } catch (const std::exception& error) {
    give_up(error.what());
  }
}

}  // namespace km
