// The journal of a Python process under `kernelmark run`: what it tells the collector for as long as it lives.
// kernelmark.record.messages has the Python side.
#include <pthread.h>

#include <atomic>
#include <csignal>
#include <string>

#include "failures.h"
#include "journal.h"
#include "library.h"
#include "python_calls.h"
#include "sampler.h"

namespace km {
namespace {

struct JobJournal {
  explicit JobJournal(const std::string& folder)
      : counters(folder + "/counters"),
        places(folder + "/places"),
        samples(folder + "/samples"),
        messages(folder + "/messages") {}

  Log counters;
  Log places;
  Stream samples;
  Stream messages;
};

// Never destroyed. It is null before it is opened, after a failure, and in a child of fork.
std::atomic<JobJournal*> job;
std::atomic<uint64_t*> signal_count;
std::atomic<uint64_t> sample_period;

template <typename Action>
void with_job(const Action& action) {
  JobJournal* journal = job;
  if (journal == nullptr) return;
  if (const char* cause = cause_of_failure([&] { action(*journal); })) {
    job = nullptr;
    report_failure(cause);
  }
}

}  // namespace
}  // namespace km

KM_EXPORT const char* km_open_job_journal(const char* folder) {
  static const int registered = pthread_atfork(nullptr, nullptr, [] { km::job = nullptr; });
  static_cast<void>(registered);
  km::sample_period = 0;
  return km::cause_of_failure([&] { km::job = new km::JobJournal(folder); });
}

KM_EXPORT void km_write_message(const char* bytes, size_t count) {
  km::with_job([&](km::JobJournal& journal) { journal.messages.append(bytes, count); });
}

// A number in shared memory, which the collector reads whenever it likes. They are numbered from 0. Null on failure.
KM_EXPORT int64_t* km_new_counter() {
  int64_t* counter = nullptr;
  km::with_job([&](km::JobJournal& journal) {
    const int64_t zero = 0;
    counter = reinterpret_cast<int64_t*>(journal.counters.append(&zero, sizeof zero));
  });
  return counter;
}

// Samples the stacks until the process ends. A later call changes the period.
KM_EXPORT void km_sample_job(uint64_t period_ns) {
  const km::PythonSettings& python = km::python_settings();
  if (python.layout.interpreter == 0 || km::sample_period.exchange(period_ns) != 0) return;
  km::with_job([&](km::JobJournal& journal) {
    km::start_sampling(python.layout, python.rules,
                       {[&journal](const std::string& name) {
                          return journal.places.offset_of(journal.places.append(name.c_str(), name.size() + 1));
                        },
                        [&journal](const km::Sample* samples, size_t count) {
                          journal.samples.append(samples, count * sizeof(km::Sample));
                        },
                        [&journal] { return km::job != &journal ? 0 : km::sample_period.load(); }});
  });
}

// From now on the signal adds 1 to `*count`. No Python code runs for it, and the calls that it interrupts go on.
KM_EXPORT void km_count_signal(int number, uint64_t* count) {
  km::signal_count = count;
  struct sigaction action {};
  action.sa_handler = [](int /*number*/) { __atomic_fetch_add(km::signal_count.load(), 1, __ATOMIC_RELAXED); };
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}
