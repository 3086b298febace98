// The driver calls InitializeInjection from cuInit when CUDA_INJECTION64_PATH names this library. From then on we
// write a journal, until the process ends or a file named "stop" appears in the journal's folder. Another process, the
// collector, reads the journal and then deletes it. See kernelmark.runtime.run.injection.
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <set>
#include <system_error>
#include <vector>

#include "buffers.h"
#include "exits.h"
#include "graphs.h"
#include "journal.h"
#include "nvidia.h"
#include "nvtx.h"

namespace km {
namespace {

// Small, because what CUPTI still holds is lost when the process is killed.
constexpr size_t kBufferBytes = size_t{1} << 20;
constexpr uint64_t kMillisecond = 1'000'000;
constexpr uint64_t kFlushPeriod = 50 * kMillisecond;
// How long to wait for work that is still on the GPU. It may never end.
constexpr uint64_t kPatience = 2000 * kMillisecond;
// How long the end of the process waits for the collector. Schedulers commonly follow SIGTERM with SIGKILL after 30 s.
constexpr uint64_t kTimeToCollect = 25'000 * kMillisecond;
// No kind that torch.profiler leaves off: see kernelmark.record.cupti.
constexpr std::array kKinds{kKernelRecord, kMemcpyRecord, kMemsetRecord, kRuntimeRecord, kDriverRecord};

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) throw std::runtime_error(std::string(name) + " is not set. Use `kernelmark run`.");
  return value;
}

struct Injection {
  Cupti cupti;
  Driver driver;
  std::string all_journals = setting("KERNELMARK_JOURNALS");
  std::string folder{};
  pid_t process = getpid();
  Handle subscription = nullptr;
  // By record kind and callback id: the calls that launch work, wait for it, or make launches run nothing.
  std::set<std::pair<uint32_t, uint32_t>> kept_calls{};
  sem_t ending{};
  std::atomic<bool> finished{};
  std::atomic<bool> waited{};
};
Injection* injection = nullptr;

void check(int status, const char* failure) {
  if (status != 0) throw std::runtime_error(std::string(failure) + " (CUPTI's error " + std::to_string(status) + ").");
}

// Of an MPI job or the like, counted from 1. It is 0 for any other process.
uint64_t rank_from_one() {
  for (const char* name : {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"}) {
    if (const char* rank = std::getenv(name)) return std::strtoul(rank, nullptr, 10) + 1;
  }
  return 0;
}

// A second copy beside a loaded one would break both.
void* open_cupti() {
  std::string path = setting("KERNELMARK_CUPTI");
  const auto prefer_loaded = [](dl_phdr_info* library, size_t /*size*/, void* chosen) {
    if (std::strstr(library->dlpi_name, "/libcupti.so") == nullptr) return 0;
    *static_cast<std::string*>(chosen) = library->dlpi_name;
    return 1;
  };
  dl_iterate_phdr(prefer_loaded, &path);
  return dlopen(path.c_str(), RTLD_NOW);
}

void buffer_requested(uint8_t** data, size_t* size, size_t* most_records) {
  *most_records = 0;
  lend_buffer(data, size, kBufferBytes);
}

// Every GPU record takes a kernel's room in the journal, and a kernel's name becomes its offset in the text.
void copy_records(Journal& journal, const KmBuffer& buffer) {
  std::vector<KernelRecord> gpu;
  std::vector<CallRecord> calls;
  std::unordered_map<uintptr_t, uint32_t> names{{0, 0}};
  for (uint8_t* record = nullptr; injection->cupti.next_record(buffer.data, buffer.valid_bytes, &record) == 0;) {
    const auto& call = *reinterpret_cast<const CallRecord*>(record);
    if (call.kind == kKernelRecord) {
      KernelRecord& kernel = gpu.emplace_back(*reinterpret_cast<const KernelRecord*>(record));
      const auto [name, is_new] = names.try_emplace(kernel.name);
      if (is_new) name->second = journal.intern(reinterpret_cast<const char*>(kernel.name));
      kernel.name = name->second;
    } else if (call.kind == kMemcpyRecord || call.kind == kMemsetRecord || call.kind == kPeerMemcpyRecord) {
      std::memcpy(&gpu.emplace_back(), record, kTransferRecordBytes);
    } else if (injection->kept_calls.count({call.kind, call.callback}) != 0) {
      calls.push_back(call);
    }
  }
  if (!calls.empty()) journal.add_call_records(calls.data(), calls.size() * sizeof(CallRecord));
  if (!gpu.empty()) journal.add_gpu_records(gpu.data(), gpu.size() * sizeof(KernelRecord));
}

void buffer_completed(Handle /*context*/, uint32_t /*stream*/, uint8_t* data, size_t /*size*/, size_t valid_bytes) {
  if (KmBuffer* buffer = reclaim_buffer(data, valid_bytes)) {
    with_journal([&](Journal& journal) { copy_records(journal, *buffer); });
    km_buffer_free(buffer);
  }
}

void choose_calls(Journal& journal) {
  constexpr std::array kWords{"Launch", "Memcpy", "Memset", "Synchronize", "BeginCapture", "EndCapture"};
  for (const uint32_t kind : {kDriverRecord, kRuntimeRecord}) {
    injection->cupti.for_each_call(
        kind == kDriverRecord ? kDriverDomain : kRuntimeDomain, [&](uint32_t id, const char* name) {
          if (std::any_of(kWords.begin(), kWords.end(), [&](const char* word) { return std::strstr(name, word); })) {
            injection->kept_calls.emplace(kind, id);
            journal.add({EventKind::kCallName, kind, id, 0, 0, journal.intern(name)});
          }
        });
  }
}

// False until cuInit has returned.
bool write_devices() {
  std::array<char, 256> name{};
  int device = 0;
  for (; injection->driver.device_name(name.data(), name.size() - 1, device) == 0; ++device) {
    with_journal([&](Journal& journal) {
      journal.add({EventKind::kDevice, 0, static_cast<uint64_t>(device), 0, 0, journal.intern(name.data())});
    });
  }
  return device > 0;
}

timespec as_timespec(uint64_t ns) {
  return {static_cast<time_t>(ns / (1000 * kMillisecond)), static_cast<long>(ns % (1000 * kMillisecond))};
}

// Safe in a signal handler, if `done` is.
template <typename Condition>
void wait_until(uint64_t patience, const Condition& done) {
  const timespec pause = as_timespec(kMillisecond);
  for (const uint64_t deadline = km_now() + patience; !done() && km_now() < deadline;) nanosleep(&pause, nullptr);
}

// It never synchronises, which would break a capture.
void finish() {
  const Cupti& cupti = injection->cupti;
  for (const uint32_t kind : kKinds) cupti.disable(kind);
  wait_until(kPatience, [&] { return cupti.flush(0) != 0 || !km_buffers_lent(); });
  const bool unfinished = km_buffers_lent();
  cupti.flush(kFlushForced);
  size_t dropped = 0;
  cupti.dropped(nullptr, 0, &dropped);
  with_journal([&](Journal& journal) { journal.add({EventKind::kFinished, unfinished ? 1U : 0U, dropped}); });
  end_journal();
  cupti.unsubscribe(injection->subscription);
  close(creat((injection->folder + "/finished").c_str(), S_IRUSR | S_IWUSR));
  injection->finished = true;
}

void flush_until_the_end() {
  const std::string stop = injection->folder + "/stop";
  for (bool ending = false, has_devices = false; !ending;) {
    const timespec deadline = as_timespec(km_now() + kFlushPeriod);
    ending =
        sem_timedwait(&injection->ending, &deadline) == 0 || journal_has_ended() || access(stop.c_str(), F_OK) == 0;
    has_devices = has_devices || write_devices();
    injection->cupti.flush(0);
  }
  finish();
}

// The collector holds a lock on the folder of all journals for as long as it lives.
bool collector_is_gone() {
  const int folder = open(injection->all_journals.c_str(), O_RDONLY | O_CLOEXEC);
  const bool gone = folder < 0 || flock(folder, LOCK_SH | LOCK_NB) == 0;
  if (folder >= 0) close(folder);
  return gone;
}

// The flushing thread does the work, since the thread that crashed may hold any lock.
void save() {
  if (getpid() != injection->process) return;
  sem_post(&injection->ending);
  wait_until(kPatience + kPatience / 2, [] { return injection->finished.load(); });
  // So that the result is there when the command returns. A second signal does not wait again.
  if (injection->finished && !injection->waited.exchange(true)) {
    wait_until(kTimeToCollect, [] { return access(injection->folder.c_str(), F_OK) != 0 || collector_is_gone(); });
  }
}

// The program's signals must go to its own threads.
void start_flushing() {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const auto run = [](void* /*nothing*/) -> void* {
    flush_until_the_end();
    return nullptr;
  };
  const int error = pthread_create(&thread, nullptr, run, nullptr);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) throw std::system_error(error, std::generic_category(), "A thread could not be started");
  pthread_detach(thread);
}

void start() {
  injection = new Injection{Cupti(open_cupti()), Driver(dlopen("libcuda.so.1", RTLD_NOW))};
  if (collector_is_gone()) return end_journal();
  const Cupti& cupti = injection->cupti;
  uint32_t version = 0;
  int driver_version = 0;
  cupti.version(&version);
  injection->driver.version(&driver_version);
  // A kernel record holds a pointer, which must be where we expect it.
  if (version > std::stoul(setting("KERNELMARK_NEWEST_CUPTI"))) {
    throw std::runtime_error("The records of CUPTI " + std::to_string(version) + " are unknown. Update kernelmark.");
  }
  injection->folder = injection->all_journals + "/" + std::to_string(injection->process) + "-XXXXXX";
  if (mkdtemp(injection->folder.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), injection->folder);
  }
  begin_journal(injection->folder);
  Journal& journal = *open_journal();
  journal.add({EventKind::kProcess, version, static_cast<uint64_t>(injection->process), km_now()});
  journal.add({EventKind::kDriver, static_cast<uint32_t>(driver_version), rank_from_one()});
  write_open_ranges();

  injection->subscription = follow_graphs(cupti, injection->driver);
  choose_calls(journal);
  check(cupti.set_thread_ids(kSystemThreadIds), "Another profiler is using CUPTI");
  check(cupti.set_clock(km_now), "CUPTI refused our clock");
  check(cupti.set_buffer_callbacks(buffer_requested, buffer_completed), "CUPTI refused our buffers");
  sem_init(&injection->ending, 0, 0);
  start_flushing();
  before_the_end(save);
  for (const uint32_t kind : kKinds) check(cupti.enable(kind), "CUPTI cannot record here");
}

}  // namespace
}  // namespace km

KM_EXPORT int InitializeInjection() {
  try {
    if (km::injection == nullptr && !km::is_exempt()) km::start();
  } catch (const std::exception& error) {
    km::give_up(error.what());
  }
  return 1;
}
