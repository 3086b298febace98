// Sees PyTorch's ops through its RecordFunction callbacks, which lie beside the dispatcher and change no kernel.
//
// Nothing here is built against PyTorch or Python. Their functions are looked up at run time, and the few layouts that
// no function gives are checked by adapters/torch/record_function.py before they are relied on.
//
// A call is described as JSON: [name, overload, inputs, source, outputs]. A tensor is {"dtype", "cpu", "shape",
// "strides"}, or {} if it has no plain sizes. The source is a line number, then the Python frames from the op outward
// to the first one of the user's, as indexes into a list of code objects. The line is 0 if none is the user's.
//
// A program makes the same calls in every step and every layer. So a call is only hashed, which needs no GIL, and its
// description is written when its hash is new to the thread.

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <mutex>
#include <new>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "call_writers.h"
#include "journal.h"
#include "library.h"
#include "python_calls.h"
#include "symbols.h"
#include "torch_abi.h"

namespace {

using namespace km::torch_abi;

struct PyObject;

struct Torch {
  uint64_t (*add_callback)(Callback);
  void (*remove_callback)(uint64_t);
  const char* (*name)(const RecordFunction*);
  const char* (*overload)(const RecordFunction*);
  uint64_t (*next_sequence_number)();
  uint64_t (*thread)();
  bool (*keys_are_excluded)(uint64_t);
  int32_t (*dim)(const IValue*, int64_t*);
  int32_t (*sizes)(const IValue*, int64_t**);
  int32_t (*strides)(const IValue*, int64_t**);
  int32_t (*dtype)(const IValue*, int32_t*);
} torch;

struct MethodDefinition {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject*);
  int flags;
  const char* doc;
};

struct Python {
  int (*is_initialized)();
  void* (*thread_state)();
  int (*lock)();
  void (*unlock)(int);
  PyObject* (*frame)();
  PyObject* (*back)(PyObject*);
  PyObject* (*code)(PyObject*);
  int (*line)(PyObject*);
  PyObject* (*attribute)(PyObject*, const char*);
  PyObject* (*call)(PyObject*, const char*, ...);
  const char* (*text)(PyObject*);
  int64_t (*integer)(PyObject*);
  PyObject* (*item)(PyObject*, PyObject*);
  int (*append)(PyObject*, PyObject*);
  PyObject* (*new_function)(const MethodDefinition*, PyObject*, PyObject*);
  void (*retain)(PyObject*);
  void (*release)(PyObject*);
  void (*fetch_error)(PyObject**, PyObject**, PyObject**);
  void (*restore_error)(PyObject*, PyObject*, PyObject*);
  int (*add_pending_call)(int (*)(void*), void*);
  int (*raise_in_thread)(unsigned long, PyObject*);
} python;

struct Error {
  PyObject *type, *value, *traceback;
};

// Holds the GIL, and sets aside the exception of an op that is failing.
class InPython {
 public:
  InPython() : state_(python.lock()) { python.fetch_error(&error_.type, &error_.value, &error_.traceback); }
  InPython(const InPython&) = delete;
  InPython& operator=(const InPython&) = delete;
  ~InPython() {
    python.restore_error(error_.type, error_.value, error_.traceback);
    python.unlock(state_);
  }

 private:
  int state_;
  Error error_{};
};

enum Kind : int64_t { kOpRow, kNodeRow, kScopeRow };

// The same fields as `Row` in kernelmark.assemble.eager_ranges.
struct Row {
  int64_t thread, system_thread, start_ns, end_ns;
  Kind kind;
  int64_t position;         // The offset of an op's description in the journal, or the number of the new scope.
  int64_t first_number;     // A node's sequence number. Otherwise, the one that the thread's next node will get.
  int64_t end_number;       // An op made the nodes up to this one.
  int64_t autograd_thread;  // As RecordFunction numbers threads: this one, or for a node the one that made it.
};

// What has gone into the open journal.
struct Log {
  int64_t number = 0;  // Counts the logs of the process from 1.
  int64_t rows = 0;
  int64_t room = 0;  // In bytes.
  int64_t full_since_ns = 0;
  // Those that Python has yet to take. Each is a line with its offset in the journal, a space and the description.
  std::string new_descriptions{};
};

struct Code {
  int64_t index;
  bool is_library;
};

struct Shared {
  Layout layout{};
  // By the hash of their names, ops that only call other ops: always (kAlways), or while one of these dispatch keys is
  // active. Filled before use.
  std::unordered_map<uint64_t, uint64_t> skipped;
  PyObject *listener = nullptr, *codes = nullptr;
  std::unordered_map<PyObject*, Code> known_codes;  // Under the GIL.
  uint64_t callbacks[2] = {};
  std::atomic<bool> logging = false;
  std::mutex log_mutex;
  Log log;
};

// Never destroyed: other threads may run ops while the process exits.
Shared& shared = *new Shared;
constexpr uint64_t kAlways = ~uint64_t{0};
constexpr size_t kSnapshotBytes = 384;
char snapshot[kSnapshotBytes];

// Of a call as it starts, without the closing bracket, or of one that has ended.
struct Description {
  std::string text;
  // The last log that it was written to, and its offset in that one's journal.
  int64_t log = 0;
  int64_t position = 0;
};

// A large model's step has some thousands. Where shapes never repeat, this keeps a thread's to about 10 MB.
constexpr size_t kMostDescriptions = size_t{1} << 14;

struct Running {
  const void* record;  // Its RecordFunction, or for a call that has none, the token that Python gave it.
  Row row;
  bool was_told;
};

struct Thread {
  bool listening = false;
  int64_t system_id = syscall(SYS_gettid);
  // Only the outermost op that does work of its own is described. What it calls is part of it.
  Running op{};
  km::CallHash op_hash;
  const Description* op_description = nullptr;
  std::unordered_map<uint64_t, Description> descriptions;  // By hash.
  std::vector<Running> nodes;
  Error deferred{};
};

thread_local Thread this_thread;

int64_t now_ns() { return static_cast<int64_t>(km_now()); }

template <typename Writer>
void write_name(Writer& out, std::string_view name, std::string_view overload) {
  out.text("[\"").text(name).text("\",\"").text(overload).text("\"");
}

// Returns the tensor's dispatch keys.
template <typename Writer>
uint64_t write_tensor(Writer& out, const IValue& tensor) {
  const Layout& layout = shared.layout;
  const auto keys = read_at<uint64_t>(tensor.object, layout.tensor_keys);
  const bool on_cpu = (keys & layout.dense_cpu) == layout.dense_cpu;
  const bool on_gpu = (keys & layout.dense_cuda) == layout.dense_cuda;
  // Asking any other tensor for its sizes may throw, print or run Python code.
  if ((!on_cpu && !on_gpu) || (keys & layout.wrappers) != 0) {
    // An undefined tensor, such as a missing bias, has autograd's keys but no backend's. Those lie below Dense.
    const uint64_t backends = (layout.dense_cpu & layout.dense_cuda) - 1;
    out.text((keys & backends) == 0 ? "null" : "{}");
    return keys;
  }
  int32_t dtype = 0;
  int64_t dim = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  torch.dtype(&tensor, &dtype);
  torch.dim(&tensor, &dim);
  torch.sizes(&tensor, &sizes);
  torch.strides(&tensor, &strides);
  out.text(R"({"cpu":)").boolean(on_cpu).text(R"(,"dtype":)").integer(dtype);
  out.text(R"(,"shape":)").integers(sizes, dim).text(R"(,"strides":)").integers(strides, dim).text("}");
  return keys;
}

// Returns the dispatch keys of all the tensors.
template <typename Writer>
uint64_t write_values(Writer& out, Values values) {
  const Layout& layout = shared.layout;
  uint64_t keys = 0;
  out.text("[");
  for (const IValue& value : values) {
    if (&value != values.first) out.text(",");
    if (value.tag == layout.tensor_tag) {
      keys |= write_tensor(out, value);
    } else if (value.tag == layout.list_tag) {
      keys |= write_values(out, read_at<Values>(value.object, layout.list_items));
    } else if (value.tag == layout.integer_tag) {
      out.integer(value.integer);
    } else if (value.tag == layout.boolean_tag) {
      out.boolean(value.boolean);
    } else {
      out.text("null");
    }
  }
  out.text("]");
  return keys;
}

// Writes values that Python has listed: `outline` is their JSON, with a "T" in the place of each of `tensors`, which
// are the addresses of TensorImpls. Returns the dispatch keys of all the tensors.
template <typename Writer>
uint64_t write_outline(Writer& out, std::string_view outline, const char* const* tensors) {
  uint64_t keys = 0;
  for (const char letter : outline) {
    if (letter == 'T') {
      IValue tensor{};
      tensor.object = *tensors++;
      keys |= write_tensor(out, tensor);
    } else {
      out.text({&letter, 1});
    }
  }
  return keys;
}

Code code_of(PyObject* frame) {
  PyObject* code = python.code(frame);
  auto known = shared.known_codes.find(code);
  if (known == shared.known_codes.end()) {
    PyObject* file = python.attribute(code, "co_filename");
    PyObject* name = python.attribute(code, "co_name");
    // A name that is not UTF-8 sets an error, which InPython drops.
    const char* path = python.text(file);
    const char* function = python.text(name);
    const bool is_library =
        path != nullptr && function != nullptr && !km::is_users_function(km::python_settings().rules, path, function);
    const Code found{static_cast<int64_t>(shared.known_codes.size()), is_library};
    python.append(shared.codes, code);
    known = shared.known_codes.emplace(code, found).first;
    python.release(name);
    python.release(file);
  }
  python.release(code);
  return known->second;
}

void write_source(km::CallText& out) {
  constexpr int kMostFrames = 200;
  int64_t source[kMostFrames + 1];
  source[0] = 0;
  int count = 1;
  if (python.thread_state() != nullptr) {
    const InPython in_python;
    PyObject* frame = python.frame();
    python.retain(frame);
    while (frame != nullptr && count <= kMostFrames) {
      const Code code = code_of(frame);
      source[count++] = code.index;
      if (!code.is_library) {
        source[0] = python.line(frame);
        break;
      }
      PyObject* inner = frame;
      frame = python.back(inner);
      python.release(inner);
    }
    python.release(frame);
  }
  out.integers(source, count);
}

// Only this thread changes its stack, so that can be read without the GIL. Equal stacks have equal sources, since the
// code objects of a source are kept alive, and no others can come to have their addresses.
void write_source(km::CallHash& out) {
  const km::InterpreterLayout& layout = km::python_settings().layout;
  if (layout.interpreter == 0) {
    km::CallText source;
    write_source(source);
    out.text(source.written);
  } else if (const void* state = python.is_initialized() != 0 ? python.thread_state() : nullptr) {
    // An interpreter that is shutting down frees the stacks of threads that still run.
    out.integer(static_cast<int64_t>(km::hash_of_own_stack(layout, state)));
  }
}

void release(Error error) {
  for (PyObject* part : {error.type, error.value, error.traceback}) python.release(part);
}

int raise_now(void* deferred) {
  const Error error = *static_cast<Error*>(deferred);
  delete static_cast<Error*>(deferred);
  python.restore_error(error.type, error.value, error.traceback);
  return -1;
}

// When this thread next runs Python code.
void raise_later(Error error) {
  const InPython in_python;
  if (syscall(SYS_gettid) == getpid()) {
    python.add_pending_call(raise_now, new Error(error));
  } else {
    python.raise_in_thread(pthread_self(), error.type);
    release(error);
  }
}

// Signal handlers run inside whatever Python code comes next, so the listener may end in the program's own
// KeyboardInterrupt. PyTorch would swallow that, so it is kept until the op has ended. Returns false if that happened.
bool tell_listener(Thread& thread, const std::string& description, bool has_ended) {
  const InPython in_python;
  PyObject* result = python.call(shared.listener, "si", description.c_str(), static_cast<int>(has_ended));
  python.release(result);
  if (result == nullptr) {
    release(thread.deferred);
    python.fetch_error(&thread.deferred.type, &thread.deferred.value, &thread.deferred.traceback);
  }
  return result != nullptr;
}

// Only with the log's lock.
int64_t position_in(km::Journal& journal, Description& description) {
  Log& log = shared.log;
  if (description.log != log.number) {
    bool is_new = false;
    description.position = journal.intern(description.text, &is_new);
    description.log = log.number;
    if (is_new) {
      log.new_descriptions.append(std::to_string(description.position)).append(" ").append(description.text) += '\n';
      log.room -= 2 * static_cast<int64_t>(description.text.size());
    }
  }
  return description.position;
}

void add_to_log(const Thread& thread, Row row, Description* description) {
  row.thread = static_cast<int64_t>(pthread_self());
  row.system_thread = thread.system_id;
  const std::lock_guard lock(shared.log_mutex);
  Log& log = shared.log;
  if (!shared.logging) return;
  if (log.room <= 0) {
    if (log.full_since_ns == 0) log.full_since_ns = now_ns();
    return;
  }
  km::with_journal([&](km::Journal& journal) {
    if (description != nullptr) row.position = position_in(journal, *description);
    journal.ops.append(&row, sizeof row);
  });
  ++log.rows;
  log.room -= static_cast<int64_t>(sizeof row);
}

// Autograd's engine, autograd functions and compiled kernels have RecordFunctions too.
bool is_operator(std::string_view name) {
  const auto is_plain = [](char each) { return each > ' ' && each <= 'z' && each != '"' && each != '\\'; };
  return std::count(name.begin(), name.end(), ':') == 2 && std::all_of(name.begin(), name.end(), is_plain);
}

bool awaits_op(const Thread& thread) { return thread.op.record == nullptr && (thread.listening || shared.logging); }

// Returns the description that has this hash. If the thread has none yet, `write` writes it.
template <typename Write>
Description& description_of(Thread& thread, km::CallHash hash, Write write) {
  if (const auto known = thread.descriptions.find(hash.value()); known != thread.descriptions.end())
    return known->second;
  km::CallText out;
  write(out);
  return thread.descriptions[hash.value()] = {std::move(out.written)};
}

// Makes this call the thread's running op, unless it only calls others. `write_inputs` returns their dispatch keys.
template <typename WriteInputs>
void open_op(Thread& thread, const void* record, std::string_view name, std::string_view overload,
             WriteInputs write_inputs) {
  km::CallHash hash;
  write_name(hash, name, overload);
  const auto skipped = shared.skipped.find(hash.value());
  const uint64_t skipping_keys = skipped == shared.skipped.end() ? 0 : skipped->second;
  if (skipping_keys == kAlways || !is_operator(name)) return;

  const uint64_t keys = write_inputs(hash);
  // A tensor subclass, vmap or autocast turns this call into others, and those are the ones that launch.
  if ((keys & shared.layout.wrappers) != 0) return;
  if ((keys & skipping_keys) != 0 && !torch.keys_are_excluded(keys & skipping_keys)) return;

  // Before the source is read, since that can run finalizers, whose ops must leave the descriptions alone.
  thread.op = {record, {}, thread.listening};
  write_source(hash);
  if (thread.descriptions.size() >= kMostDescriptions) thread.descriptions.clear();
  thread.op_hash = hash;
  thread.op_description = &description_of(thread, hash, [&](km::CallText& out) {
    write_name(out, name, overload);
    write_inputs(out.text(","));
    write_source(out.text(","));
  });
  thread.op.row.first_number = static_cast<int64_t>(torch.next_sequence_number());
  if (thread.listening) tell_listener(thread, thread.op_description->text + ']', false);
  thread.op.row.start_ns = now_ns();
}

// Ends the thread's running op, if `record` is the one that opened it.
template <typename WriteOutputs>
void close_op(Thread& thread, const void* record, WriteOutputs write_outputs) {
  if (thread.op.record != record) return;
  Row row = thread.op.row;
  row.end_ns = now_ns();
  row.autograd_thread = static_cast<int64_t>(torch.thread());
  row.end_number = static_cast<int64_t>(torch.next_sequence_number());
  write_outputs(thread.op_hash);
  Description& description = description_of(thread, thread.op_hash, [&](km::CallText& out) {
    write_outputs(out.text(thread.op_description->text).text(","));
    out.text("]");
  });
  if (shared.logging) add_to_log(thread, row, &description);
  if (thread.op.was_told) {
    // It must close what it opened, even if it is interrupted.
    if (!tell_listener(thread, description.text, true)) tell_listener(thread, description.text, true);
    if (thread.deferred.type != nullptr) raise_later(std::exchange(thread.deferred, {}));
  }
  thread.op.record = nullptr;
}

NoContext start_op(const RecordFunction& record) {
  Thread& thread = this_thread;
  if (!awaits_op(thread)) return {};
  open_op(thread, &record, torch.name(&record), torch.overload(&record), [&](auto& out) {
    const auto* inputs = read_at<const IValue*>(&record, shared.layout.inputs);
    const auto count = read_at<size_t>(&record, shared.layout.inputs + 8);
    return write_values(out, {inputs, inputs + count});
  });
  // PyTorch copies a call's outputs if this flag is set once the callbacks have run. Most calls are views or lie inside
  // another op, and asking for the outputs of all would add a third to PyTorch's own cost.
  if (thread.op.record == &record)
    reinterpret_cast<bool*>(const_cast<RecordFunction*>(&record))[shared.layout.needs_outputs] = true;
  return {};
}

void end_op(const RecordFunction& record, void* /*context*/) {
  close_op(this_thread, &record,
           [&](auto& out) { write_values(out, read_at<Values>(&record, shared.layout.outputs)); });
}

NoContext start_node(const RecordFunction& record) {
  if (!shared.logging) return {};
  Row row{};
  row.kind = kNodeRow;
  row.first_number = read_at<int64_t>(&record, shared.layout.sequence_number);
  row.autograd_thread = read_at<int64_t>(&record, shared.layout.forward_thread);
  row.start_ns = now_ns();
  this_thread.nodes.push_back({&record, row, false});
  return {};
}

void end_node(const RecordFunction& record, void* /*context*/) {
  Thread& thread = this_thread;
  if (thread.nodes.empty() || thread.nodes.back().record != &record) return;
  Row row = thread.nodes.back().row;
  thread.nodes.pop_back();
  row.end_ns = now_ns();
  add_to_log(thread, row, nullptr);
}

// A module's call changes the scope twice, and in Python this would be half of its cost.
PyObject* log_scope(PyObject* numbers, PyObject* frame) {
  PyObject* number = python.item(numbers, frame);
  if (number == nullptr) return nullptr;
  Row row{};
  row.kind = kScopeRow;
  row.start_ns = row.end_ns = now_ns();
  row.position = python.integer(number);
  row.first_number = static_cast<int64_t>(torch.next_sequence_number());
  row.autograd_thread = static_cast<int64_t>(torch.thread());
  add_to_log(this_thread, row, nullptr);
  return number;
}

constexpr int kTakesOneObject = 8;  // METH_O
constexpr MethodDefinition kLogScope{"log_scope", log_scope, kTakesOneObject, nullptr};

std::atomic<pthread_t> snapshot_thread;

void take_snapshot(const RecordFunction& record, void* /*context*/) {
  if (pthread_equal(pthread_self(), snapshot_thread) != 0) std::memcpy(snapshot, &record, kSnapshotBytes);
}

uint64_t add_callback(Scope scope, decltype(Callback::start) start, decltype(Callback::end) end,
                      bool needs_outputs = false) {
  Callback callback{start, end};
  callback.scopes[scope] = true;
  callback.needs_inputs = scope == kOp;
  callback.needs_outputs = needs_outputs;
  return torch.add_callback(callback);
}

// A DataLoader's workers are forked, perhaps while another thread holds the lock.
void stop_logging_in_child() {
  shared.logging = false;
  new (&shared.log_mutex) std::mutex;
}

}  // namespace

// Takes the handles of libtorch_python and of the interpreter. Returns the first symbol that they lack, or null.
KM_EXPORT const char* km_ops_bind(void* torch_library, void* python_library) {
  km::SymbolBinder bind{torch_library};
  bind(torch.add_callback, "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
  bind(torch.remove_callback, "_ZN2at14removeCallbackEm");
  bind(torch.name, "_ZNK2at14RecordFunction4nameEv");
  bind(torch.overload, "_ZNK2at14RecordFunction13overload_nameEv");
  bind(torch.next_sequence_number, "_ZN2at15sequence_number4peekEv");
  bind(torch.thread, "_ZN2at14RecordFunction15currentThreadIdEv");
  bind(torch.keys_are_excluded, "_ZN3c104impl31tls_is_dispatch_keyset_excludedENS_14DispatchKeySetE");
  bind(torch.dim, "aoti_torch_get_dim");
  bind(torch.sizes, "aoti_torch_get_sizes");
  bind(torch.strides, "aoti_torch_get_strides");
  bind(torch.dtype, "aoti_torch_get_dtype");
  bind.library = python_library;
  bind(python.is_initialized, "Py_IsInitialized");
  bind(python.thread_state, "PyGILState_GetThisThreadState");
  bind(python.lock, "PyGILState_Ensure");
  bind(python.unlock, "PyGILState_Release");
  bind(python.frame, "PyEval_GetFrame");
  bind(python.back, "PyFrame_GetBack");
  bind(python.code, "PyFrame_GetCode");
  bind(python.line, "PyFrame_GetLineNumber");
  bind(python.attribute, "PyObject_GetAttrString");
  bind(python.call, "PyObject_CallFunction");
  bind(python.text, "PyUnicode_AsUTF8");
  bind(python.integer, "PyLong_AsLongLong");
  bind(python.item, "PyObject_GetItem");
  bind(python.append, "PyList_Append");
  bind(python.new_function, "PyCFunction_NewEx");
  bind(python.retain, "Py_IncRef");
  bind(python.release, "Py_DecRef");
  bind(python.fetch_error, "PyErr_Fetch");
  bind(python.restore_error, "PyErr_Restore");
  bind(python.add_pending_call, "Py_AddPendingCall");
  bind(python.raise_in_thread, "PyThreadState_SetAsyncExc");
  pthread_atfork(nullptr, nullptr, stop_logging_in_child);
  return bind.missing;
}

// Calls `run`, and returns a copy of the last RecordFunction that ended in it. No pointer in it has been followed.
KM_EXPORT const char* km_ops_snapshot(PyObject* run, int scope) {
  std::memset(snapshot, 0, kSnapshotBytes);
  snapshot_thread = pthread_self();
  const uint64_t handle = add_callback(static_cast<Scope>(scope), nullptr, take_snapshot, scope == kOp);
  python.release(python.call(run, nullptr));
  torch.remove_callback(handle);
  return snapshot;
}

// `listener(description, has_ended)` is told of the ops on threads that listen. `codes` is the list that sources index.
KM_EXPORT void km_ops_configure(const Layout* layout, PyObject* listener, PyObject* codes) {
  for (PyObject* kept : {listener, codes}) python.retain(kept);
  shared.layout = *layout;
  shared.listener = listener;
  shared.codes = codes;
  shared.known_codes.clear();
  this_thread.descriptions.clear();
}

KM_EXPORT void km_ops_skip(const char* name, const char* overload, uint64_t under_keys) {
  km::CallHash hash;
  write_name(hash, name, overload);
  shared.skipped[hash.value()] |= under_keys;
}

KM_EXPORT void km_ops_add_callbacks() {
  shared.callbacks[kOp] = add_callback(kOp, start_op, end_op);
  shared.callbacks[kBackwardNode] = add_callback(kBackwardNode, start_node, end_node);
}

KM_EXPORT void km_ops_remove_callbacks() {
  for (const uint64_t handle : shared.callbacks) torch.remove_callback(handle);
}

// For the calling thread. Returns whether it was listening.
KM_EXPORT bool km_ops_listen(bool listening) {
  Thread& thread = this_thread;
  // A capture that begins inside an op would otherwise see none.
  if (listening && !thread.op.was_told) thread.op.record = nullptr;
  std::swap(thread.listening, listening);
  return listening;
}

// These two stand in for the callbacks around a call that has no RecordFunction: see adapters/torch/custom_ops.py.
// `token` is any address that is this call's alone. The last two arguments are those of `write_outline`.
KM_EXPORT void km_ops_start_call(const void* token, const char* name, const char* overload, const char* outline,
                                 const char* const* tensors) {
  Thread& thread = this_thread;
  if (!awaits_op(thread)) return;
  open_op(thread, token, name, overload, [&](auto& out) { return write_outline(out, outline, tensors); });
}

KM_EXPORT void km_ops_end_call(const void* token, const char* outline, const char* const* tensors) {
  close_op(this_thread, token, [&](auto& out) { write_outline(out, outline, tensors); });
}

// Logs the ops and backward nodes of all threads into the open journal, until they take `room` bytes.
// Returns a function that logs a change of scope to some frame, by the number that `numbers[frame]` gives.
KM_EXPORT PyObject* km_ops_start_log(int64_t room, PyObject* numbers) {
  PyObject* function = python.new_function(&kLogScope, numbers, nullptr);
  const std::lock_guard lock(shared.log_mutex);
  shared.log = {shared.log.number + 1};
  shared.log.room = room;
  shared.logging = true;
  return function;
}

KM_EXPORT int64_t km_ops_log_length() {
  const std::lock_guard lock(shared.log_mutex);
  return shared.log.rows;
}

// The text stays valid until the thread's next call.
KM_EXPORT const char* km_ops_take_descriptions() {
  static thread_local std::string taken;
  const std::lock_guard lock(shared.log_mutex);
  taken = std::exchange(shared.log.new_descriptions, {});
  return taken.c_str();
}

// Returns when the log ran out of room, or 0.
KM_EXPORT int64_t km_ops_stop_log() {
  const std::lock_guard lock(shared.log_mutex);
  shared.logging = false;
  return shared.log.full_since_ns;
}
