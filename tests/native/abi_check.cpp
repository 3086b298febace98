// Compiles only if native/nvidia_abi.h agrees with NVIDIA's headers.
#include <cupti_activity.h>
#include <cupti_callbacks.h>
#include <cupti_version.h>
#include <nvtx3/nvToolsExt.h>

#include "../../native/nvidia_abi.h"

using namespace km;

#define SAME(ours, theirs) static_assert(long{ours} == long{theirs})
#define FIELD(Ours, ours, Theirs, theirs) static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs))

SAME(kMemcpyRecord, CUPTI_ACTIVITY_KIND_MEMCPY);
SAME(kMemsetRecord, CUPTI_ACTIVITY_KIND_MEMSET);
SAME(kDriverRecord, CUPTI_ACTIVITY_KIND_DRIVER);
SAME(kRuntimeRecord, CUPTI_ACTIVITY_KIND_RUNTIME);
SAME(kKernelRecord, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
SAME(kPeerMemcpyRecord, CUPTI_ACTIVITY_KIND_MEMCPY2);
SAME(kFlushForced, CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
SAME(kPerThreadBuffers, CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER);
FIELD(KernelRecord, name, CUpti_ActivityKernel9, name);
static_assert(sizeof(KernelRecord) == offsetof(CUpti_ActivityKernel9, graphId) + 4);
static_assert(kTransferRecordBytes == sizeof(CUpti_ActivityMemset4));
static_assert(kTransferRecordBytes >= offsetof(CUpti_ActivityMemcpyPtoP4, graphId) + 4);
FIELD(CallRecord, callback, CUpti_ActivityAPI, cbid);
FIELD(CallRecord, start, CUpti_ActivityAPI, start);
FIELD(CallRecord, end, CUpti_ActivityAPI, end);
FIELD(CallRecord, thread, CUpti_ActivityAPI, threadId);
FIELD(CallRecord, correlation, CUpti_ActivityAPI, correlationId);
static_assert(sizeof(CallRecord) == sizeof(CUpti_ActivityAPI));

SAME(kDriverDomain, CUPTI_CB_DOMAIN_DRIVER_API);
SAME(kRuntimeDomain, CUPTI_CB_DOMAIN_RUNTIME_API);
SAME(kResourceDomain, CUPTI_CB_DOMAIN_RESOURCE);
SAME(kNodeCreated, CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED);
SAME(kNodeDestroyed, CUPTI_CBID_RESOURCE_GRAPHNODE_DESTROY_STARTING);
SAME(kNodeCloned, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED);
#if CUPTI_API_VERSION >= 130000
SAME(kNodeUpdated, CUPTI_CBID_RESOURCE_GRAPH_NODE_UPDATED);
#endif
SAME(kCallExit, CUPTI_API_EXIT);
FIELD(CallData, arguments, CUpti_CallbackData, functionParams);
FIELD(CallData, status, CUpti_CallbackData, functionReturnValue);
FIELD(CallData, correlation, CUpti_CallbackData, correlationId);
FIELD(ResourceData, graph, CUpti_ResourceData, resourceDescriptor);
FIELD(GraphData, node, CUpti_GraphData, node);
FIELD(GraphData, original_node, CUpti_GraphData, originalNode);

SAME(kKernelNode, CU_GRAPH_NODE_TYPE_KERNEL);
SAME(kChildNode, CU_GRAPH_NODE_TYPE_GRAPH);
FIELD(KernelParams, grid, CUDA_KERNEL_NODE_PARAMS_v2, gridDimX);
FIELD(KernelParams, block, CUDA_KERNEL_NODE_PARAMS_v2, blockDimX);
FIELD(KernelParams, kernel, CUDA_KERNEL_NODE_PARAMS_v2, kern);
FIELD(KernelParams, kernel, CUDA_KERNEL_NODE_PARAMS_v3, kern);
static_assert(sizeof(KernelParams) == sizeof(CUDA_KERNEL_NODE_PARAMS_v2));
FIELD(NodeParams, kernel, CUgraphNodeParams, kernel);
static_assert(sizeof(CUgraphEdgeData) == sizeof(uint64_t));

SAME(kAsciiMessage, NVTX_MESSAGE_TYPE_ASCII);
SAME(kWideMessage, NVTX_MESSAGE_TYPE_UNICODE);
SAME(kRegisteredMessage, NVTX_MESSAGE_TYPE_REGISTERED);
FIELD(NvtxAttributes, message_type, nvtxEventAttributes_t, messageType);
FIELD(NvtxAttributes, message, nvtxEventAttributes_t, message);
FIELD(NvtxCallbacks, module_table, NvtxExportTableCallbacks, GetModuleFunctionTable);
SAME(kNvtxCallbacksTable, NVTX_ETID_CALLBACKS);
SAME(kNvtxNoTracking, NVTX_NO_PUSH_POP_TRACKING);
SAME(kNvtxCore, NVTX_CB_MODULE_CORE);
SAME(kNvtxDomains, NVTX_CB_MODULE_CORE2);
SAME(kStartEx, NVTX_CBID_CORE_RangeStartEx);
SAME(kPushEx, NVTX_CBID_CORE_RangePushEx);
SAME(kPop, NVTX_CBID_CORE_RangePop);
SAME(kDomainStart, NVTX_CBID_CORE2_DomainRangeStartEx);
SAME(kDomainPop, NVTX_CBID_CORE2_DomainRangePop);
SAME(kRegisterA, NVTX_CBID_CORE2_DomainRegisterStringA);
SAME(kCreateDomainW, NVTX_CBID_CORE2_DomainCreateW);
