#include "python_stacks.h"

#include <fnmatch.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>
#include <utility>

#include "line_table.h"

namespace km {
namespace {

// A stack that is read while it changes could lead in a circle.
constexpr int kMostFrames = 1000, kMostThreads = 4096;
constexpr uint64_t kLongestText = 4096, kLongestLineTable = uint64_t{1} << 24;

// These are the same in every version: an object's type, the length of a string or bytes, and what follows that.
constexpr uint64_t kObjectType = 8, kObjectLength = 16, kTextState = 32, kBytesData = 32;
// From Python 3.14 on, a frame keeps flags in the low bits of its pointer to the code.
constexpr uint64_t kPointerFlags = 7;

// NOLINTBEGIN(performance-no-int-to-ptr)
uint64_t own_word(uint64_t address) { return *reinterpret_cast<const uint64_t*>(address); }
// NOLINTEND(performance-no-int-to-ptr)

// 0 where the address cannot be read.
template <typename Value>
Value read_value(uint64_t address) {
  Value value{};
  return read_memory(address, &value, sizeof value) ? value : Value{};
}

std::string read_bytes(uint64_t address, uint64_t count) {
  std::string bytes(count, '\0');
  return read_memory(address, bytes.data(), count) ? bytes : "";
}

void append_utf8(std::string& text, uint32_t letter) {
  const unsigned further = letter < 0x80 ? 0 : letter < 0x800 ? 1 : letter < 0x10000 ? 2 : 3;
  constexpr std::array<uint32_t, 4> kFirstByte{0, 0xC0, 0xE0, 0xF0};
  text += static_cast<char>(kFirstByte[further] | letter >> (6 * further));
  for (unsigned left = further; left > 0; --left)
    text += static_cast<char>(0x80U | (letter >> (6 * (left - 1)) & 0x3FU));
}

}  // namespace

bool read_memory(uint64_t address, void* into, size_t bytes) {
  const iovec ours{into, bytes};
  const iovec theirs{reinterpret_cast<void*>(address), bytes};  // NOLINT(performance-no-int-to-ptr)
  return process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0) == static_cast<ssize_t>(bytes);
}

uint32_t first_fitting(const std::vector<CodeRule>& rules, const std::string& text, uint32_t otherwise) {
  for (const CodeRule& rule : rules) {
    if (fnmatch(rule.pattern.c_str(), text.c_str(), FNM_NOESCAPE) == 0) return rule.value;
  }
  return otherwise;
}

bool is_users_function(const StackRules& rules, const std::string& file, const std::string& name) {
  // A tensor subclass, such as vLLM's weights or MONAI's images, passes every call through this method. Its caller's
  // line says more.
  const bool passes_calls_on = fnmatch("*__torch_function__", name.c_str(), 0) == 0;
  return !passes_calls_on && first_fitting(rules.user_code, file, 1) != 0;
}

StackReader::StackReader(const InterpreterLayout& layout, StackRules rules, NamePlace name_place)
    : layout_(layout), rules_(std::move(rules)), name_place_(std::move(name_place)) {}

uint64_t StackReader::word(uint64_t address) {
  const uint64_t block = address & ~(kBlockBytes - 1);
  uint64_t value = 0;
  if (block == 0 || address - block > kBlockBytes - sizeof value) return 0;
  if (block != block_address_) {
    block_address_ = read_memory(block, block_.data(), kBlockBytes) ? block : 0;
    if (block_address_ == 0) return 0;
  }
  std::memcpy(&value, block_.data() + (address - block), sizeof value);
  return value;
}

// A string holds one, two or four bytes a letter, straight after its header.
std::string StackReader::text(uint64_t address) const {
  const auto length = read_value<uint64_t>(address + kObjectLength);
  const auto state = read_value<uint32_t>(address + kTextState);
  const uint32_t width = (state >> 2U) & 7U;
  const bool is_ascii = (state & 0x40U) != 0;
  if (length > kLongestText || width == 0 || width > 4) return "";
  if (is_ascii) return read_bytes(address + layout_.ascii_data, length);
  const std::string letters = read_bytes(address + layout_.wide_data, length * width);
  std::string encoded;
  for (size_t at = 0; at < letters.size(); at += width) {
    uint32_t letter = 0;
    std::memcpy(&letter, &letters[at], width);
    append_utf8(encoded, letter);
  }
  return encoded;
}

StackReader::Code StackReader::read_code(uint64_t address) {
  Code code;
  if (read_value<uint64_t>(address + kObjectType) != layout_.code_type) return code;
  code.name_address = read_value<uint64_t>(address + layout_.code_name);
  code.file = text(read_value<uint64_t>(address + layout_.code_file));
  code.name = text(code.name_address);
  code.activity = first_fitting(rules_.activities, code.file + ":" + code.name, 0);
  code.is_users = !code.file.empty() && is_users_function(rules_, code.file, code.name);
  if (code.is_users) {
    code.first_line = read_value<int32_t>(address + layout_.code_first_line);
    const auto table = read_value<uint64_t>(address + layout_.code_line_table);
    const auto length = read_value<uint64_t>(table + kObjectLength);
    if (length <= kLongestLineTable) code.line_table = read_bytes(table + kBytesData, length);
  }
  return code;
}

StackReader::Code& StackReader::code_at(uint64_t address) {
  const auto known = codes_.find(address);
  return known != codes_.end() ? known->second : codes_[address] = read_code(address);
}

uint32_t StackReader::place_of(uint64_t code_address, uint64_t instruction) {
  Code& code = code_at(code_address);
  if (read_value<uint64_t>(code_address + layout_.code_name) != code.name_address) code = read_code(code_address);
  if (!code.is_users) return 0;
  // Before a frame's first instruction this is negative.
  const int64_t signed_offset = layout_.is_python_310 != 0
                                    ? int64_t{2} * static_cast<int32_t>(instruction)
                                    : static_cast<int64_t>(instruction - code_address - layout_.code_instructions);
  const auto offset = static_cast<uint64_t>(std::max<int64_t>(signed_offset, 0));
  uint32_t& place = code.places[offset];
  if (place == 0) {
    const auto line_at = layout_.is_python_310 != 0 ? line_in_python_310 : line_from_python_311;
    const std::string name =
        code.file + ":" + std::to_string(line_at(code.line_table, code.first_line, offset)) + "\n" + code.name;
    uint32_t& named = places_[name];
    if (named == 0) named = name_place_(name);
    place = named;
  }
  return place;
}

void StackReader::read_stack(uint64_t frame, ThreadPlace& thread) {
  for (int depth = 0; frame != 0 && depth < kMostFrames; ++depth) {
    const uint64_t code_address = word(frame + layout_.frame_code) & ~kPointerFlags;
    const Code& code = code_at(code_address);
    if (code.activity != 0) thread.activity = code.activity;
    if (code.is_users && thread.place == 0)
      thread.place = place_of(code_address, word(frame + layout_.frame_instruction));
    frame = word(frame + layout_.frame_previous);
  }
}

std::vector<ThreadPlace> StackReader::read_threads() {
  std::vector<ThreadPlace> threads;
  block_address_ = 0;
  uint64_t state = word(layout_.interpreter + layout_.first_thread);
  for (int count = 0; state != 0 && count < kMostThreads; ++count) {
    const uint64_t ident = word(state + layout_.thread_ident);
    const uint64_t next = word(state + layout_.next_thread);
    uint64_t frame = word(state + layout_.thread_frame);
    if (layout_.frame_in_link != kNoOffset) frame = read_value<uint64_t>(frame + layout_.frame_in_link);
    if (frame != 0) {
      threads.push_back({ident, read_value<uint32_t>(ident + layout_.system_thread_id), 0, 0});
      read_stack(frame, threads.back());
    }
    state = next;
  }
  return threads;
}

uint64_t hash_of_own_stack(const InterpreterLayout& layout, const void* own_state) {
  // The multiplier of Fibonacci hashing, which spreads the few bits in which two addresses differ.
  constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;
  const uint64_t instruction_bits = layout.is_python_310 != 0 ? UINT32_MAX : UINT64_MAX;
  uint64_t frame = own_word(reinterpret_cast<uint64_t>(own_state) + layout.thread_frame);
  if (layout.frame_in_link != kNoOffset) frame = own_word(frame + layout.frame_in_link);
  uint64_t hash = 0;
  for (; frame != 0; frame = own_word(frame + layout.frame_previous)) {
    const uint64_t instruction = own_word(frame + layout.frame_instruction) & instruction_bits;
    // From 3.11 on, the instruction's address tells the code too.
    hash = (hash ^ (hash >> 32U) ^ instruction) * kMultiplier;
    if (layout.is_python_310 != 0) hash ^= own_word(frame + layout.frame_code);
  }
  return hash;
}

}  // namespace km
