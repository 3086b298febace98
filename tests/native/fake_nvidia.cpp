// The driver, CUPTI and NVTX's loader in one library, with the order of callbacks that an H200 gave.
#include "fake_nvidia.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>

#include "../../native/nvidia_abi.h"

using namespace km;

struct FakeNode {
  uint64_t id;
  uint32_t grid;
  FakeNode* before;
};

struct FakeGraph {
  uint32_t id;
  std::deque<FakeNode> nodes;
};

namespace {

enum Call : uint32_t { kLaunchKernel = 1, kGraphLaunch, kInstantiate, kCalls };
constexpr const char* kCallNames[] = {"", "cuLaunchKernel", "cuGraphLaunch", "cuGraphInstantiateWithFlags"};
constexpr size_t kKernelBytes = 216;
constexpr int kRefused = 1;
const char kKernelName[] = "_Z4workv";

std::atomic<Callback> subscriber;
std::atomic<bool> followed[kCalls], recording, initialized;
std::atomic<uint32_t> last_id;

std::mutex mutex;
BufferRequested request;
BufferCompleted complete;
uint8_t* buffer;
size_t size, used, dropped;
uint64_t gpu_time;

uint64_t now() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

void hand_back() {
  if (buffer != nullptr) complete(nullptr, 0, buffer, size, used);
  buffer = nullptr;
  used = 0;
}

struct Record {
  uint8_t bytes[kKernelBytes] = {};
  template <typename Value>
  Record& with(size_t offset, Value value) {
    std::memcpy(bytes + offset, &value, sizeof value);
    return *this;
  }
  void write(size_t length) {
    if (buffer == nullptr || used + length > size) {
      size_t most_records = 0;
      hand_back();
      request(&buffer, &size, &most_records);
      if (buffer == nullptr) std::abort();
    }
    if (length > size) return void(++dropped);
    std::memcpy(buffer + used, bytes, length);
    used += length;
  }
};

void run(uint32_t correlation, const std::deque<FakeNode>& nodes) {
  if (!recording) return;
  const std::lock_guard lock(mutex);
  const uint64_t start = now();
  gpu_time = std::max(gpu_time, start + 2000);
  for (const FakeNode& node : nodes) {
    Record kernel;
    kernel.with(0, kKernelRecord).with(16, gpu_time).with(24, gpu_time + 100).with(48, 7U).with(52, node.grid);
    for (size_t offset = 56; offset < 76; offset += 4) kernel.with(offset, 1U);
    kernel.with(92, correlation).with(104, +kKernelName).with(144, node.id).with(156, uint32_t(node.id >> 32));
    kernel.write(kKernelBytes);
    gpu_time += 100;
  }
}

void tell_of_node(uint32_t callback, FakeNode* node, FakeNode* original = nullptr) {
  const GraphData graph{nullptr, nullptr, node, original};
  const ResourceData data{nullptr, nullptr, &graph};
  if (Callback tell = subscriber) tell(nullptr, kResourceDomain, callback, &data);
}

template <typename Body>
void make_call(Call call, std::initializer_list<Handle> arguments, Body body) {
  const int status = 0;
  CallData data{0, kCallNames[call], arguments.begin(), &status, nullptr, nullptr, 0, nullptr, ++last_id};
  if (Callback tell = subscriber; tell && followed[call]) tell(nullptr, kDriverDomain, call, &data);
  body(data.correlation);
  data.site = kCallExit;
  if (Callback tell = subscriber; tell && followed[call]) tell(nullptr, kDriverDomain, call, &data);
}

FakeNode* append(FakeGraph* graph, uint32_t grid) {
  FakeNode* before = graph->nodes.empty() ? nullptr : &graph->nodes.back();
  graph->nodes.push_back({uint64_t{graph->id} << 32 | graph->nodes.size(), grid, before});
  tell_of_node(kNodeCreated, &graph->nodes.back());
  return &graph->nodes.back();
}

void* injected(const char* variable, const char* function) {
  const char* path = std::getenv(variable);
  return path == nullptr ? nullptr : dlsym(dlopen(path, RTLD_NOW), function);
}

NvtxFunction nvtx(unsigned slot) {
  static NvtxFunction functions[16];
  static NvtxFunction* table[16];
  static const NvtxCallbacks callbacks{sizeof callbacks, [](int module, NvtxFunction*** found, unsigned* last) {
                                         *found = table;
                                         *last = 15;
                                         return int{module == kNvtxCore};
                                       }};
  static std::once_flag once;
  std::call_once(once, [] {
    for (int at = 0; at < 16; ++at) table[at] = &functions[at];
    if (void* initialize = injected("NVTX_INJECTION64_PATH", "InitializeInjectionNvtx2")) {
      reinterpret_cast<int (*)(NvtxExportTable)>(initialize)([](uint32_t) -> const void* { return &callbacks; });
    }
  });
  return functions[slot];
}

template <typename Value>
int give(Value* out, Value value) {
  *out = value;
  return 0;
}

}  // namespace

extern "C" {

FakeGraph* fake_graph() { return new FakeGraph{++last_id, {}}; }
void fake_add_kernel(FakeGraph* graph, uint32_t grid) { append(graph, grid); }
void fake_kernel(uint32_t grid) {
  make_call(kLaunchKernel, {}, [&](uint32_t correlation) { run(correlation, {{0, grid, nullptr}}); });
}

FakeGraph* fake_instantiate(FakeGraph* graph) {
  FakeGraph* executable = fake_graph();
  make_call(kInstantiate, {&executable, graph}, [&](uint32_t) {
    for (FakeNode& node : graph->nodes) tell_of_node(kNodeCloned, append(executable, node.grid), &node);
  });
  return executable;
}

void fake_launch(FakeGraph* executable) {
  make_call(kGraphLaunch, {executable}, [&](uint32_t correlation) { run(correlation, executable->nodes); });
}

void fake_push(const char* name) {
  if (nvtx(kPushA)) reinterpret_cast<int (*)(const char*)>(nvtx(kPushA))(name);
}
void fake_pop() {
  if (nvtx(kPop)) reinterpret_cast<int (*)()>(nvtx(kPop))();
}

int cuInit(unsigned) {
  initialized = true;
  if (void* initialize = injected("CUDA_INJECTION64_PATH", "InitializeInjection"))
    reinterpret_cast<int (*)()>(initialize)();
  return 0;
}
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuDeviceGetCount(int* count) { return initialized ? give(count, 1) : kRefused; }
int cuDeviceGetName(char* name, int room, int device) { return std::strncpy(name, "Fake GPU", room), device; }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* active) { return give(active, 1); }
int cuGraphGetNodes() { return kRefused; }
int cuKernelGetName() { return kRefused; }
int cuGraphNodeGetType(FakeNode*, int* type) { return give(type, int{kKernelNode}); }
int cuFuncGetName(const char** name, Handle) { return give(name, +kKernelName); }
int cuGraphKernelNodeGetParams_v2(FakeNode* node, KernelParams* params) {
  return give(params, {&last_id, {node->grid, 1, 1}, {1, 1, 1}, 0, nullptr, nullptr, nullptr, nullptr});
}
int cuGraphNodeGetDependencies_v2(FakeNode* node, Handle* sources, uint64_t*, size_t* count) {
  if (sources != nullptr) *sources = node->before;
  return give(count, size_t{node->before != nullptr});
}

int cuptiGetVersion(uint32_t* version) { return give(version, 130001U); }
int cuptiSubscribe(Handle* subscription, Callback callback, void*) {
  *subscription = &subscriber;
  return subscriber.exchange(callback) != nullptr;
}
int cuptiUnsubscribe(Handle) { return subscriber = nullptr, 0; }
int cuptiEnableCallback(uint32_t on, Handle, int domain, uint32_t id) {
  if (domain == kDriverDomain) followed[id] = on;
  return 0;
}
int cuptiGetCallbackName(int domain, uint32_t id, const char** name) {
  return domain == kDriverDomain && id < kCalls ? give(name, kCallNames[id]) : kRefused;
}
int cuptiGetGraphNodeId(FakeNode* node, uint64_t* id) { return give(id, node->id); }
int cuptiGetGraphExecId(FakeGraph* executable, uint32_t* id) { return give(id, executable->id); }
int cuptiGetTimestamp(uint64_t* time) { return give(time, now()); }
int cuptiActivityRegisterTimestampCallback(uint64_t (*)()) { return 0; }
int cuptiActivityEnable(uint32_t) { return recording = true, 0; }
int cuptiActivityDisable(uint32_t) { return recording = false, 0; }

int cuptiActivitySetAttribute(int /*attribute*/, size_t* /*bytes*/, void* /*value*/) { return 0; }

int cuptiActivityRegisterCallbacks(BufferRequested requested, BufferCompleted completed) {
  const std::lock_guard lock(mutex);
  request = requested;
  complete = completed;
  return 0;
}
int cuptiActivityFlushAll(uint32_t) {
  const std::lock_guard lock(mutex);
  hand_back();
  return 0;
}
int cuptiActivityGetNumDroppedRecords(Handle, uint32_t, size_t* count) {
  const std::lock_guard lock(mutex);
  return give(count, dropped);
}
int cuptiActivityGetNextRecord(uint8_t* start, size_t valid_bytes, uint8_t** record) {
  *record = *record == nullptr ? start : *record + (**record == kKernelRecord ? kKernelBytes : sizeof(CallRecord));
  return *record >= start + valid_bytes;
}
}
