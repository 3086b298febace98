#include "recorder.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bitset>
#include <cstring>
#include <utility>
#include <vector>

#include "buffers.h"
#include "library.h"
#include "threads.h"

namespace km {
namespace {

// What CUPTI has not handed back is lost when the process is killed.
constexpr uint64_t kFlushPeriod = 20 * kMillisecond;
constexpr uint32_t kCupti13 = 130000;
constexpr uint64_t kNever = UINT64_MAX;

// No kind that torch.profiler leaves off. With serial kernels or peer copies enabled even for a moment, CUPTI 13.0 made
// the first launch of a graph in a later profile fail.
constexpr std::array kGpuKinds{kKernelRecord, kMemcpyRecord, kMemsetRecord};
// Once these have been on, every CUDA call stays slower for the life of the process, and an eager step by a third.
// Callbacks on the few calls that matter leave no such cost, so these are only for when another tool has the
// subscription. That tool has slowed the calls already.
constexpr std::array kCallKinds{kRuntimeRecord, kDriverRecord};
// The calls that launch work, wait for it, or make launches run nothing.
constexpr std::array kWordsOfKeptCalls{"Launch",       "Memcpy",         "Memset",    "Synchronize",
                                       "BeginCapture", "BeginRecapture", "EndCapture"};

struct Recording {
  Cupti cupti;
  RecordingOptions options;
  std::shared_ptr<Journal> journal{};
  Handle subscription = nullptr;
  // By callback id.
  std::bitset<Cupti::kMostCallbacks> kept_driver_calls{}, kept_runtime_calls{};
  std::atomic<size_t> events{};

  bool keeps(uint32_t kind, uint32_t callback) const {
    if (callback >= Cupti::kMostCallbacks) return false;
    return kind == kDriverRecord ? kept_driver_calls[callback] : kind == kRuntimeRecord && kept_runtime_calls[callback];
  }
  bool has_room() { return events++ < options.most_events; }
};

// Never destroyed: CUPTI may call back while the process exits.
std::shared_ptr<Recording>& newest = *new std::shared_ptr<Recording>;
std::mutex newest_mutex;

// A signal handler may use these, so they need no lock.
sem_t wake_up;
std::atomic<bool> is_child_of_fork;
std::atomic<uint64_t> stop_at;
std::atomic<bool> has_finished{true};

// Null in a child of fork, which must not write into its parent's files.
std::shared_ptr<Recording> newest_recording() {
  if (is_child_of_fork) return nullptr;
  const std::lock_guard lock(newest_mutex);
  return newest;
}

void check(int status, const char* failure) {
  if (status != 0) throw std::runtime_error(std::string(failure) + " (CUPTI's error " + std::to_string(status) + ").");
}

void buffer_requested(uint8_t** data, size_t* size, size_t* most_records) {
  *most_records = 0;
  lend_buffer(data, size);
}

// Every GPU record takes a kernel's room in the journal, and a kernel's name becomes its offset in the text.
void copy_records(Recording& recording, Journal& journal, uint8_t* data, size_t valid_bytes) {
  std::vector<KernelRecord> gpu;
  std::vector<CallRecord> calls;
  std::unordered_map<uintptr_t, uint32_t> names{{0, 0}};
  for (uint8_t* record = nullptr; recording.cupti.next_record(data, valid_bytes, &record) == 0;) {
    const auto& call = *reinterpret_cast<const CallRecord*>(record);
    if (call.kind == kKernelRecord) {
      if (!recording.has_room()) continue;
      KernelRecord& kernel = gpu.emplace_back(*reinterpret_cast<const KernelRecord*>(record));
      const auto [name, is_new] = names.try_emplace(kernel.name);
      if (is_new) name->second = journal.intern(reinterpret_cast<const char*>(kernel.name));
      kernel.name = name->second;
    } else if (call.kind == kMemcpyRecord || call.kind == kMemsetRecord || call.kind == kPeerMemcpyRecord) {
      if (recording.has_room()) std::memcpy(&gpu.emplace_back(), record, kTransferRecordBytes);
    } else if (recording.keeps(call.kind, call.callback) && recording.has_room()) {
      calls.push_back(call);
    }
  }
  if (!calls.empty()) journal.calls.append(calls.data(), calls.size() * sizeof(CallRecord));
  if (!gpu.empty()) journal.gpu.append(gpu.data(), gpu.size() * sizeof(KernelRecord));
}

void buffer_completed(Handle /*context*/, uint32_t /*stream*/, uint8_t* data, size_t /*size*/, size_t valid_bytes) {
  if (!is_lent(data)) return;
  with_journal([&](Journal& journal) {
    if (const auto recording = newest_recording()) copy_records(*recording, journal, data, valid_bytes);
  });
  reclaim_buffer(data);
}

// Writes the same record that CUPTI's own tracing of calls would.
void time_call(Recording& recording, uint32_t kind, uint32_t callback, const CallData& data) {
  static thread_local CallRecord runtime_call{};
  static thread_local CallRecord driver_call{};
  // The runtime's call into the driver has the same correlation, and would look like a second launch.
  if (kind == kDriverRecord && runtime_call.start != 0 && runtime_call.correlation == data.correlation) return;
  CallRecord& call = kind == kDriverRecord ? driver_call : runtime_call;
  if (data.site != kCallExit) {
    call = {kind, callback, km_now(), 0, 0, this_thread_id(), data.correlation, 0};
  } else if (call.start != 0 && call.correlation == data.correlation) {
    call.end = km_now();
    with_journal([&](Journal& journal) {
      if (recording.has_room()) journal.calls.append(&call, sizeof call);
    });
    call.start = 0;
  }
}

void on_callback(void* /*user*/, int domain, uint32_t callback, const void* data) {
  const auto recording = journal_has_ended() ? nullptr : newest_recording();
  if (recording == nullptr) return;
  const uint32_t kind = domain == kDriverDomain ? kDriverRecord : kRuntimeRecord;
  if (domain != kResourceDomain && recording->keeps(kind, callback)) {
    time_call(*recording, kind, callback, *static_cast<const CallData*>(data));
  }
  if (recording->options.listener != nullptr) recording->options.listener(nullptr, domain, callback, data);
}

void choose_calls(Recording& recording) {
  for (const uint32_t kind : {kDriverRecord, kRuntimeRecord}) {
    auto& kept = kind == kDriverRecord ? recording.kept_driver_calls : recording.kept_runtime_calls;
    const int domain = kind == kDriverRecord ? kDriverDomain : kRuntimeDomain;
    recording.cupti.for_each_call(domain, [&](uint32_t id, const char* name) {
      const auto is_in_name = [&](const char* word) { return std::strstr(name, word) != nullptr; };
      kept[id] = std::any_of(kWordsOfKeptCalls.begin(), kWordsOfKeptCalls.end(), is_in_name);
      if (kept[id]) recording.journal->add({EventKind::kCallName, kind, id, 0, 0, recording.journal->intern(name)});
    });
  }
}

// CUPTI's own clock is ours, but torch.profiler leaves it counting CPU cycles. Each time that a clock is set, CUPTI may
// garble more timestamps (https://github.com/pytorch/pytorch/issues/192021), so it is set only when it is another.
void use_our_clock(const Cupti& cupti) {
  const uint64_t before = km_now();
  uint64_t theirs = 0;
  const bool is_ours = cupti.timestamp(&theirs) == 0 && before <= theirs && theirs <= km_now();
  if (!is_ours) check(cupti.set_clock(km_now), "CUPTI refused our clock");
}

// CUPTI 13 gives each thread a buffer of its own, and a flush from another thread then races with a launch that is
// taking room in it. The launch writes through a wild pointer, and the program dies. So all threads share the buffers,
// as they do before CUPTI 13, and after any torch.profiler.
void share_buffers(const Cupti& cupti) {
  uint8_t is_per_thread = 0;
  size_t bytes = sizeof is_per_thread;
  const int status = cupti.set_attribute(kPerThreadBuffers, &bytes, &is_per_thread);
  // An older one may not know the attribute, and shares its buffers already.
  if (cupti.version() >= kCupti13) check(status, "CUPTI refused to share its buffers among threads");
}

void enable(const Recording& recording) {
  const Cupti& cupti = recording.cupti;
  for (const uint32_t kind : kGpuKinds) check(cupti.enable(kind), "CUPTI cannot record here");
  if (recording.subscription == nullptr) {
    for (const uint32_t kind : kCallKinds) check(cupti.enable(kind), "CUPTI cannot record here");
    return;
  }
  for (uint32_t id = 0; id < Cupti::kMostCallbacks; ++id) {
    if (recording.kept_driver_calls[id]) cupti.enable_callback(1, recording.subscription, kDriverDomain, id);
    if (recording.kept_runtime_calls[id]) cupti.enable_callback(1, recording.subscription, kRuntimeDomain, id);
  }
}

// While anyone holds the subscription, a torch.profiler that starts records nothing, then or later.
// CUPTI itself stays attached: detach.cpp says when it may be taken out.
void disable(const Recording& recording) {
  for (const uint32_t kind : kGpuKinds) recording.cupti.disable(kind);
  if (recording.subscription != nullptr) {
    recording.cupti.unsubscribe(recording.subscription);
  } else {
    for (const uint32_t kind : kCallKinds) recording.cupti.disable(kind);
  }
}

// It asks CUPTI and not the GPU: to synchronise would break another thread's capture, and could wait for ever.
void wait_for_buffers(const Cupti& cupti, uint64_t before_number, uint64_t patience) {
  const uint64_t deadline = km_now() + patience;
  while (cupti.flush(0) == 0 && holds_buffer_before(before_number) && km_now() < deadline) sleep_for(kMillisecond);
}

void finish(const Recording& recording) {
  const Cupti& cupti = recording.cupti;
  const uint64_t stopped = std::min<uint64_t>(stop_at, km_now());
  with_journal([&](Journal& journal) { journal.add({EventKind::kStopped, 0, 0, stopped}); });
  // A replay that is not recorded overwrites the end stamps of the replay before it, if CUPTI has yet to read them. So
  // recording goes on until the window's own records are back. What it takes in meanwhile is left out later.
  const uint64_t patience_for_each_wait = recording.options.patience_ns / 2;
  wait_for_buffers(cupti, buffers_lent_so_far(), patience_for_each_wait);
  disable(recording);
  wait_for_buffers(cupti, kNever, patience_for_each_wait);
  const bool unfinished = holds_buffer_before();
  cupti.flush(kFlushForced);
  size_t dropped = 0;
  cupti.dropped(nullptr, 0, &dropped);
  const size_t over_limit =
      std::max<size_t>(recording.events, recording.options.most_events) - recording.options.most_events;
  with_journal([&](Journal& journal) {
    journal.add({EventKind::kFinished, unfinished ? 1U : 0U, dropped, over_limit});
  });
  end_journal();
  if (!recording.options.folder.empty()) {
    close(creat((recording.options.folder + "/finished").c_str(), S_IRUSR | S_IWUSR));
  }
  has_finished = true;
}

void flush_until_stopped(const Recording& recording) {
  const std::string& folder = recording.options.folder;
  const std::string request = folder + "/stop";
  while (km_now() < stop_at && !journal_has_ended() && (folder.empty() || access(request.c_str(), F_OK) != 0)) {
    wait_for(&wake_up, kFlushPeriod);
    if (recording.options.meanwhile) recording.options.meanwhile();
    recording.cupti.flush(0);
  }
  finish(recording);
}

}  // namespace

Handle prepare_recording(const Cupti& cupti, RecordingOptions options) {
  static const int initialized =
      sem_init(&wake_up, 0, 0) + pthread_atfork(nullptr, nullptr, [] { is_child_of_fork = true; });
  static_cast<void>(initialized);
  is_child_of_fork = false;
  const std::shared_ptr<Recording> recording(new Recording{cupti, std::move(options)});
  recording->journal = std::make_shared<Journal>(recording->options.folder, recording->options.most_events);
  recording->journal->add({EventKind::kProcess, cupti.version(), static_cast<uint64_t>(getpid()), km_now()});
  choose_calls(*recording);
  if (cupti.subscribe(&recording->subscription, on_callback, nullptr) != 0) {
    if (recording->options.listener != nullptr)
      throw std::runtime_error("Another profiler is using CUPTI. Run without it.");
    recording->subscription = nullptr;
  }
  const std::lock_guard lock(newest_mutex);
  newest = recording;
  return recording->subscription;
}

void start_recording() {
  const auto recording = newest_recording();
  const Cupti& cupti = recording->cupti;
  try {
    use_our_clock(cupti);
    share_buffers(cupti);
    check(cupti.set_buffer_callbacks(buffer_requested, buffer_completed), "CUPTI refused our buffers");
    // A launch that was under way as the last recording ended may have taken one. No journal is open for its records.
    if (holds_buffer_before()) cupti.flush(kFlushForced);
    forget_lent_buffers();
    size_t dropped_earlier = 0;
    cupti.dropped(nullptr, 0, &dropped_earlier);
    stop_at = kNever;
    begin_journal(recording->journal);
    enable(*recording);
    has_finished = false;
    start_thread("km-recorder", [recording] { flush_until_stopped(*recording); });
  } catch (const std::exception&) {
    disable(*recording);
    end_journal();
    has_finished = true;
    throw;
  }
}

std::shared_ptr<Journal> recorded_journal() {
  const auto recording = newest_recording();
  return recording == nullptr ? nullptr : recording->journal;
}

void release_recording() {
  const std::lock_guard lock(newest_mutex);
  newest = nullptr;
}

void stop_recording(uint64_t at_ns) {
  if (is_child_of_fork || has_finished) return;
  stop_at = std::min<uint64_t>(stop_at, at_ns);
  sem_post(&wake_up);
}

bool wait_for_recording(uint64_t patience_ns) {
  // A child of fork has no recorder's thread to wait for.
  if (is_child_of_fork) return true;
  for (const uint64_t deadline = km_now() + patience_ns; !has_finished && km_now() < deadline;) {
    sleep_for(kMillisecond / 4);
  }
  return has_finished;
}

}  // namespace km
