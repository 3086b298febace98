#include "journal.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace km {
namespace {

Journal* kept = nullptr;
std::atomic<bool> is_open;
std::atomic<bool> has_ended;

}  // namespace

Journal::Journal(const std::string& folder)
    : text_(folder + "/text"),
      ranges_(folder + "/ranges"),
      gpu_(folder + "/gpu"),
      calls_(folder + "/calls"),
      events_(folder + "/events") {}

uint32_t Journal::intern(std::string_view text) {
  const std::lock_guard lock(mutex_);
  if (const auto found = interned_.find(text); found != interned_.end()) return found->second;
  const auto* copy = reinterpret_cast<const char*>(text_.append(std::string(text).c_str(), text.size() + 1));
  return interned_[{copy, text.size()}] = text_.offset_of(copy);
}

RangeEntry* Journal::add_range(uint64_t start, uint32_t thread, std::string_view name, const RangeEntry* parent) {
  const RangeEntry range{start, 0, thread, intern(name), offset_of(parent)};
  return reinterpret_cast<RangeEntry*>(ranges_.append(&range, sizeof range));
}

bool is_exempt() {
  const char* process = std::getenv("KERNELMARK_EXEMPT");
  return process != nullptr && process == std::to_string(getpid());
}

void begin_journal(const std::string& folder) {
  kept = new Journal(folder);
  is_open = true;
  // CUDA does not work in a child that was forked after it began, so that child has nothing to record.
  pthread_atfork(nullptr, nullptr, end_journal);
}

void end_journal() {
  has_ended = true;
  is_open = false;
}

bool journal_has_ended() { return has_ended; }

Journal* open_journal() { return is_open ? kept : nullptr; }

void give_up(const char* cause) {
  if (!has_ended.exchange(true)) {
    dprintf(STDERR_FILENO, "kernelmark: warning: recording stopped, and the program goes on without it. %s\n", cause);
  }
  end_journal();
}

}  // namespace km
