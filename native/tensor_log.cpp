// Logs where the tensors of each captured op lie in memory, and what is allocated between the ops.
//
// It only reads addresses and sizes, and holds no tensor. adapters/torch/tensor_log.py reads the lines, which are JSON:
//   ["op", capture, tips before, name, overload, inputs, tips after, outputs]
//   ["allocation", capture, tips, address, bytes]
// Tips are the nodes on which the stream's next node will depend. Each input and output is a list of the tensors in
// it, and a tensor is [address, dtype, shape, strides].

#include "tensor_log.h"

#include <atomic>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "library.h"
#include "symbols.h"
#include "torch_abi.h"

namespace {

using namespace km::torch_abi;

struct Torch {
  uint64_t (*add_callback)(Callback);
  void (*remove_callback)(uint64_t);
  const char* (*name)(const RecordFunction*);
  const char* (*overload)(const RecordFunction*);
  int32_t (*dim)(const IValue*, int64_t*);
  int32_t (*sizes)(const IValue*, int64_t**);
  int32_t (*strides)(const IValue*, int64_t**);
  int32_t (*dtype)(const IValue*, int32_t*);
  int32_t (*address)(const IValue*, void**);
} torch;

// The same fields as `Gpu` in Python.
struct Gpu {
  uint64_t dense_keys;
  int32_t (*current_stream)(int32_t, void**);
  // cuStreamGetCaptureInfo_v3, which every driver that can list a kernel's parameters has.
  int (*capture_info)(void*, int*, uint64_t*, void**, const uint64_t**, const void**, size_t*);
} gpu;

Layout layout;

struct Log {
  std::atomic<bool> is_open = false;
  uint64_t callback = 0;
  std::mutex mutex;
  std::string lines;
};

// Never destroyed: other threads may run ops while the process exits.
Log& shared = *new Log;

struct Position {
  uint64_t capture = 0;  // 0 where the stream is not capturing.
  std::vector<uint64_t> tips;
};

Position position_now() {
  constexpr int kCurrentDevice = -1;
  constexpr int kCaptureActive = 1;
  void* stream = nullptr;
  if (gpu.current_stream(kCurrentDevice, &stream) != 0 || stream == nullptr) return {};
  int status = 0;
  uint64_t capture = 0;
  const uint64_t* tips = nullptr;
  const void* edge_data = nullptr;
  size_t count = 0;
  if (gpu.capture_info(stream, &status, &capture, nullptr, &tips, &edge_data, &count) != 0) return {};
  if (status != kCaptureActive) return {};
  return {capture, {tips, tips + count}};
}

// Everything is written with a comma after it, which this takes back.
void close_list(std::string& out) {
  if (out.back() == ',') out.pop_back();
  out += "],";
}

template <typename Number>
void write_numbers(std::string& out, const Number* numbers, size_t count) {
  out += '[';
  for (size_t at = 0; at < count; ++at) out.append(std::to_string(numbers[at])) += ',';
  close_list(out);
}

// Returns whether the value holds a plain tensor on the GPU. Asking any other for its sizes may run Python code.
bool write_tensors(std::string& out, const IValue& value) {
  if (value.tag == layout.list_tag) {
    bool has_any = false;
    for (const IValue& item : read_at<Values>(value.object, layout.list_items)) has_any |= write_tensors(out, item);
    return has_any;
  }
  if (value.tag != layout.tensor_tag) return false;
  const auto keys = read_at<uint64_t>(value.object, layout.tensor_keys);
  if ((keys & gpu.dense_keys) != gpu.dense_keys || (keys & layout.wrappers) != 0) return false;
  void* address = nullptr;
  int32_t dtype = 0;
  int64_t dim = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  if (torch.address(&value, &address) != 0 || address == nullptr) return false;
  torch.dtype(&value, &dtype);
  torch.dim(&value, &dim);
  torch.sizes(&value, &sizes);
  torch.strides(&value, &strides);
  out.append("[").append(std::to_string(reinterpret_cast<uint64_t>(address))).append(",");
  out.append(std::to_string(dtype)) += ',';
  write_numbers(out, sizes, static_cast<size_t>(dim));
  write_numbers(out, strides, static_cast<size_t>(dim));
  close_list(out);
  return true;
}

bool write_values(std::string& out, Values values) {
  bool has_any = false;
  out += '[';
  for (const IValue& value : values) {
    has_any |= write_tensors(out += '[', value);
    close_list(out);
  }
  close_list(out);
  return has_any;
}

std::string line_start(const char* kind, const Position& position) {
  std::string line = std::string("[\"") + kind + "\"," + std::to_string(position.capture) + ',';
  write_numbers(line, position.tips.data(), position.tips.size());
  return line;
}

void add_line(std::string line) {
  close_list(line);
  line.back() = '\n';
  const std::lock_guard lock(shared.mutex);
  if (shared.is_open) shared.lines += line;
}

struct Running {
  const RecordFunction* record;
  Position before;
  std::string inputs;
};

thread_local std::vector<Running> running;

// Autograd functions and compiled kernels have RecordFunctions too, with names that may be any text.
bool is_operator(std::string_view name) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_:";
  return name.find("::") != std::string_view::npos && name.find_first_not_of(kLetters) == std::string_view::npos;
}

NoContext start_op(const RecordFunction& record) {
  if (!is_operator(torch.name(&record))) return {};
  // The inputs can be read only now.
  const auto* first = read_at<const IValue*>(&record, layout.inputs);
  std::string inputs;
  if (!write_values(inputs, {first, first + read_at<size_t>(&record, layout.inputs + 8)})) return {};
  if (Position before = position_now(); before.capture != 0)
    running.push_back({&record, std::move(before), std::move(inputs)});
  return {};
}

void end_op(const RecordFunction& record, void* /*context*/) {
  if (running.empty() || running.back().record != &record) return;
  const Running op = std::move(running.back());
  running.pop_back();
  const Position after = position_now();
  if (after.capture != op.before.capture || after.tips == op.before.tips) return;
  std::string line = line_start("op", op.before);
  line.append("\"").append(torch.name(&record)).append("\",\"").append(torch.overload(&record)).append("\",");
  write_numbers(line += op.inputs, after.tips.data(), after.tips.size());
  write_values(line, read_at<Values>(&record, layout.outputs));
  add_line(std::move(line));
}

}  // namespace

bool km::log_allocation(uint64_t address, uint64_t bytes) {
  if (!shared.is_open) return false;
  const Position position = position_now();
  if (position.capture == 0) return false;
  add_line(line_start("allocation", position) + std::to_string(address) + ',' + std::to_string(bytes));
  return true;
}

// Takes the handle of libtorch_python. Returns the first symbol that it lacks, or null.
KM_EXPORT const char* km_tensor_log_bind(void* library, const Layout* checked_layout, const Gpu* given_gpu) {
  km::SymbolBinder bind{library};
  bind(torch.add_callback, "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
  bind(torch.remove_callback, "_ZN2at14removeCallbackEm");
  bind(torch.name, "_ZNK2at14RecordFunction4nameEv");
  bind(torch.overload, "_ZNK2at14RecordFunction13overload_nameEv");
  bind(torch.dim, "aoti_torch_get_dim");
  bind(torch.sizes, "aoti_torch_get_sizes");
  bind(torch.strides, "aoti_torch_get_strides");
  bind(torch.dtype, "aoti_torch_get_dtype");
  bind(torch.address, "aoti_torch_get_data_ptr");
  layout = *checked_layout;
  gpu = *given_gpu;
  return bind.missing;
}

KM_EXPORT void km_tensor_log_open() {
  Callback callback{start_op, end_op};
  callback.scopes[kOp] = callback.needs_inputs = callback.needs_outputs = true;
  shared.is_open = true;
  shared.callback = torch.add_callback(callback);
}

KM_EXPORT void km_tensor_log_close() {
  torch.remove_callback(shared.callback);
  const std::lock_guard lock(shared.mutex);
  shared.is_open = false;
  shared.lines = {};
}

// Returns the lines since the last call. The text stays valid until the thread's next call.
KM_EXPORT const char* km_tensor_log_take() {
  static thread_local std::string taken;
  const std::lock_guard lock(shared.mutex);
  taken = std::exchange(shared.lines, {});
  return taken.c_str();
}
