// The driver calls InitializeInjection from cuInit when CUDA_INJECTION64_PATH names this library. From then on we
// record, until the process ends or the collector asks us to stop. See kernelmark.collect.injected.
#include "injection.h"

#include <link.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <system_error>

#include "exits.h"
#include "graphs.h"
#include "library.h"
#include "nvtx.h"
#include "recorder.h"
#include "threads.h"

namespace km {
namespace {

// The end of the process waits this long for work that is still on the GPU.
constexpr uint64_t kPatience = 2000 * kMillisecond;
// Twice the number at which the collector asks for a stop.
constexpr size_t kMostEvents = 12'000'000;

bool is_python() { return dlsym(RTLD_DEFAULT, "Py_IsInitialized") != nullptr; }

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr) throw std::runtime_error(std::string(name) + " is not set. Use `kernelmark run`.");
  return value;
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

// False until cuInit has returned.
bool write_devices(const Driver& driver) {
  std::array<char, 256> name{};
  int device = 0;
  for (; driver.device_name(name.data(), name.size() - 1, device) == 0; ++device) {
    with_journal([&](Journal& journal) {
      journal.add({EventKind::kDevice, 0, static_cast<uint64_t>(device), 0, 0, journal.intern(name.data())});
    });
  }
  return device > 0;
}

// The recorder's thread does the work, since the thread that crashed may hold any lock.
void save() {
  stop_recording(km_now());
  wait_for_recording(kPatience + kPatience / 2);
}

void start() {
  // The collector deletes this folder when it ends, and a process that starts after that has nobody to record for.
  const std::string all_journals = setting("KERNELMARK_JOURNALS");
  if (access(all_journals.c_str(), F_OK) != 0) return end_journal();
  const FindFunction in_cupti = functions_of(open_cupti());
  const Cupti cupti(in_cupti);
  const GraphIds ids(in_cupti);
  const Driver driver(functions_of(dlopen("libcuda.so.1", RTLD_NOW)));
  const uint32_t version = cupti.version();
  int driver_version = 0;
  driver.version(&driver_version);
  // A kernel record holds a pointer, which must be where we expect it.
  if (version > std::stoul(setting("KERNELMARK_NEWEST_CUPTI"))) {
    throw std::runtime_error("The records of CUPTI " + std::to_string(version) + " are unknown. Update kernelmark.");
  }
  std::string folder = all_journals + "/" + std::to_string(getpid()) + "-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) throw std::system_error(errno, std::generic_category(), folder);

  auto name_devices = [driver, has_names = false]() mutable { has_names = has_names || write_devices(driver); };
  Handle subscription = prepare_recording(cupti, {folder, kMostEvents, kPatience, on_graph_callback, name_devices});
  follow_graphs(cupti, subscription, ids, driver);
  recorded_journal()->add({EventKind::kDriver, static_cast<uint32_t>(driver_version), rank_from_one()});
  start_recording();
  write_open_ranges();
  static_cast<void>(std::atexit(save));
  // A Python program's handlers stay as they are, so a signal that kills it loses the last few milliseconds.
  if (!is_python()) before_deadly_signals(save);
}

}  // namespace

bool is_exempt() {
  // A process keeps its id when it replaces Python with another program.
  const char* process = std::getenv("KERNELMARK_EXEMPT");
  return process != nullptr && process == std::to_string(getpid()) && is_python();
}

}  // namespace km

KM_EXPORT int InitializeInjection() {
  static bool has_started = false;
  try {
    if (!km::is_exempt() && !std::exchange(has_started, true)) km::start();
  } catch (const std::exception& error) {
    km::give_up(error.what());
  }
  return 1;
}
