// The parts of the driver's, CUPTI's and NVTX's binary interfaces that we use, so that building needs no toolkit.
// tests/native/abi_check.cpp compares them with NVIDIA's headers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace km {

using Handle = void*;

// CUPTI's activity records.

using NextRecord = int (*)(uint8_t* buffer, size_t valid_bytes, uint8_t** record);
using BufferRequested = void (*)(uint8_t** buffer, size_t* size, size_t* most_records);
using BufferCompleted = void (*)(Handle context, uint32_t stream, uint8_t* buffer, size_t size, size_t valid_bytes);

enum ActivityKind : uint32_t {
  kMemcpyRecord = 1,
  kMemsetRecord = 2,
  kDriverRecord = 4,
  kRuntimeRecord = 5,
  kKernelRecord = 10,
  kPeerMemcpyRecord = 22,
};

// The start of each kind of record is the same in every release, and holds all the fields that we read.
struct KernelRecord {
  uint32_t kind;
  std::array<uint8_t, 100> before_name;
  uintptr_t name;
  std::array<uint8_t, 48> after_name;
};
constexpr size_t kTransferRecordBytes = 88;
struct CallRecord {
  uint32_t kind;
  uint32_t callback;
  uint64_t start;
  uint64_t end;
  uint32_t process;
  uint32_t thread;
  uint32_t correlation;
  uint32_t status;
};

constexpr uint32_t kFlushForced = 1;
constexpr int kPerThreadBuffers = 9;

// CUPTI's callbacks.

enum CallbackDomain : int { kDriverDomain = 1, kRuntimeDomain = 2, kResourceDomain = 3 };
enum ResourceCallback : uint32_t { kNodeCreated = 13, kNodeDestroyed = 14, kNodeCloned = 20, kNodeUpdated = 22 };
using Callback = void (*)(void* user, int domain, uint32_t callback, const void* data);

constexpr int kCallExit = 1;
struct CallData {
  int site;
  const char* function;
  // Every call that we follow begins with pointer-sized arguments.
  const Handle* arguments;
  const int* status;
  const char* symbol;
  Handle context;
  uint32_t context_id;
  uint64_t* shared;
  uint32_t correlation;
};

struct GraphData {
  Handle graph;
  Handle original_graph;
  Handle node;
  Handle original_node;
};

struct ResourceData {
  Handle context;
  Handle stream;
  const GraphData* graph;
};

// The driver's graphs.

enum NodeType : int { kKernelNode = 0, kChildNode = 4 };

struct KernelParams {
  Handle function;
  std::array<uint32_t, 3> grid;
  std::array<uint32_t, 3> block;
  uint32_t shared_bytes;
  Handle arguments;
  Handle extra;
  // The first version of this structure ends here.
  Handle kernel;
  Handle context;
};

struct NodeParams {
  int type;
  std::array<int, 3> reserved;
  KernelParams kernel;
};

// NVTX.

enum NvtxMessage : int32_t { kAsciiMessage = 1, kWideMessage = 2, kRegisteredMessage = 3 };
struct NvtxAttributes {
  std::array<uint8_t, 32> before_message;
  int32_t message_type;
  const void* message;
};

using NvtxFunction = void (*)();
struct NvtxCallbacks {
  size_t size;
  int (*module_table)(int module, NvtxFunction*** table, unsigned* last_index);
};
using NvtxExportTable = const void* (*)(uint32_t table);
constexpr uint32_t kNvtxCallbacksTable = 1;
constexpr int kNvtxNoTracking = -2;

enum NvtxModule : int { kNvtxCore = 1, kNvtxDomains = 5 };
enum NvtxCoreSlot : unsigned { kStartEx = 4, kStartA, kStartW, kEnd, kPushEx, kPushA, kPushW, kPop };
enum NvtxDomainSlot : unsigned {
  kDomainStart = 2,
  kDomainEnd,
  kDomainPush,
  kDomainPop,
  kRegisterA = 10,
  kRegisterW,
  kCreateDomainA,
  kCreateDomainW,
};

}  // namespace km
