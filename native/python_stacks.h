// Reads the Python stacks of this process's threads without the GIL, so that the program is never held up.
//
// A thread changes its stack while it is being read, and may free what a pointer led to. So every read is a system
// call, which fails where a plain read would crash. Now and then a stack is a mixture of two moments.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

namespace km {

// Where the interpreter keeps what we read. kernelmark.record.interpreter measures it, and has the same fields.
// All but the first four are offsets in bytes.
struct InterpreterLayout {
  uint64_t interpreter;
  uint64_t code_type;
  const void* (*current_thread)();
  // Python 3.10 counts instructions, and has another line table. Later versions point to the instruction.
  uint64_t is_python_310;
  uint64_t first_thread;
  uint64_t next_thread, thread_ident, thread_frame;
  // Python 3.11 and 3.12 reach the frame through one more pointer. kNoOffset for the others.
  uint64_t frame_in_link;
  uint64_t frame_previous, frame_code, frame_instruction;
  uint64_t code_file, code_name, code_first_line, code_line_table, code_instructions;
  uint64_t ascii_data, wide_data;
  // In the C library's structure for a thread.
  uint64_t system_thread_id;
};
constexpr uint64_t kNoOffset = UINT64_MAX;

// A shell pattern, and what it says of the code that fits it. The first that fits decides.
struct CodeRule {
  std::string pattern;
  uint32_t value;
};

struct StackRules {
  // For a file: whether it is the user's code. One that fits no rule is.
  std::vector<CodeRule> user_code;
  // For "file:function": a number for what the thread is doing, such as compiling.
  std::vector<CodeRule> activities;
};

// Where one thread is.
struct ThreadPlace {
  uint64_t ident;
  uint32_t system_id;
  // What `name_place` gave for the innermost line of the user's code, or 0 if the stack has none.
  uint32_t place;
  // Of the outermost frame that has one, or 0.
  uint32_t activity;
};

class StackReader {
 public:
  // Gets "file:line", a line feed and the function's name, once for each place. It returns a number other than 0.
  using NamePlace = std::function<uint32_t(const std::string&)>;

  StackReader(const InterpreterLayout& layout, StackRules rules, NamePlace name_place);

  std::vector<ThreadPlace> read_threads();
  // A code object may be freed, and its address given to another. Call this now and then.
  void forget_code() { codes_.clear(); }

 private:
  struct Code {
    uint64_t name_address = 0;
    bool is_users = false;
    uint32_t activity = 0;
    int32_t first_line = 0;
    std::string file, name, line_table;
    // By an instruction's offset.
    std::unordered_map<uint64_t, uint32_t> places;
  };

  static constexpr uint64_t kBlockBytes = 4096;

  uint64_t word(uint64_t address);
  std::string text(uint64_t address) const;
  Code read_code(uint64_t address);
  Code& code_at(uint64_t address);
  uint32_t place_of(uint64_t code_address, uint64_t instruction);
  void read_stack(uint64_t frame, ThreadPlace& thread);

  InterpreterLayout layout_;
  StackRules rules_;
  NamePlace name_place_;
  std::unordered_map<uint64_t, Code> codes_;
  std::unordered_map<std::string, uint32_t> places_;
  // The last block that was read. A thread's frames lie next to each other, so one read serves many.
  uint64_t block_address_ = 0;
  std::array<char, kBlockBytes> block_{};
};

// Reads this process's memory. It returns false where a plain read would crash.
bool read_memory(uint64_t address, void* into, size_t bytes);

uint32_t first_fitting(const std::vector<CodeRule>& rules, const std::string& text, uint32_t otherwise);

// Whether source lines may point into this function. kernelmark.model.user_code has the rules for its file.
bool is_users_function(const StackRules& rules, const std::string& file, const std::string& name);

// A hash of the code and the instruction of each frame of the calling thread, whose PyThreadState is `own_state`.
uint64_t hash_of_own_stack(const InterpreterLayout& layout, const void* own_state);

}  // namespace km
