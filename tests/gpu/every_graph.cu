// Builds and changes graphs in every way that CUDA offers. A kernel's grid is the number in its innermost range's
// name, so each record carries its own truth.
#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#define CHECK(call)                                                     \
  if (cudaError_t status = (call)) {                                    \
    std::printf("line %d: %s\n", __LINE__, cudaGetErrorString(status)); \
    std::exit(1);                                                       \
  }

__global__ void work() {}
__global__ void other_work() {}
__global__ void repeat(cudaGraphConditionalHandle condition, int* left, int times) {
  if (blockIdx.x == 0) cudaGraphSetConditional(condition, ++*left % times != 0);
}

struct Range {
  explicit Range(const std::string& name) { nvtxRangePushA(name.c_str()); }
  explicit Range(int grid) : Range("n" + std::to_string(grid)) {}
  ~Range() { nvtxRangePop(); }
};

using Nodes = std::vector<cudaGraphNode_t>;
cudaStream_t stream;
int* counters;

cudaKernelNodeParams params(int grid, void (*kernel)() = work, int block = 1) {
  return {reinterpret_cast<void*>(kernel), dim3(grid), dim3(block), 0, nullptr, nullptr};
}

cudaGraphNode_t add(cudaGraph_t graph, int grid, Nodes after = {}) {
  Range range(grid);
  cudaGraphNode_t node;
  auto launch = params(grid);
  CHECK(cudaGraphAddKernelNode(&node, graph, after.data(), after.size(), &launch));
  return node;
}

cudaGraphNode_t add_child(cudaGraph_t graph, const char* name, cudaGraph_t child, Nodes after = {}) {
  Range range(name);
  cudaGraphNode_t node;
  CHECK(cudaGraphAddChildGraphNode(&node, graph, after.data(), after.size(), child));
  return node;
}

cudaGraph_t empty() {
  cudaGraph_t graph;
  CHECK(cudaGraphCreate(&graph, 0));
  return graph;
}

cudaGraph_t chain(int first, int count) {
  cudaGraph_t graph;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  for (int grid = first; grid < first + count; grid++) {
    Range range(grid);
    work<<<grid, 1, 0, stream>>>();
  }
  CHECK(cudaStreamEndCapture(stream, &graph));
  return graph;
}

struct Conditional {
  cudaGraphNode_t node;
  cudaGraph_t* bodies;
  cudaGraphConditionalHandle handle;
};

Conditional add_conditional(cudaGraph_t graph, cudaGraphConditionalNodeType type, int bodies, int value, Nodes after) {
  Conditional made;
  CHECK(cudaGraphConditionalHandleCreate(&made.handle, graph, value, cudaGraphCondAssignDefault));
  cudaGraphNodeParams node = {cudaGraphNodeTypeConditional};
  node.conditional.handle = made.handle;
  node.conditional.type = type;
  node.conditional.size = bodies;
  CHECK(cudaGraphAddNode(&made.node, graph, after.data(), nullptr, after.size(), &node));
  made.bodies = node.conditional.phGraph_out;
  return made;
}

void end_loop(const Conditional& loop, int grid, int times, cudaGraphNode_t after) {
  Range range(grid);
  auto handle = loop.handle;
  void* arguments[] = {&handle, &counters, &times};
  cudaKernelNodeParams launch{reinterpret_cast<void*>(repeat), dim3(grid), dim3(1), 0, arguments, nullptr};
  cudaGraphNode_t node;
  CHECK(cudaGraphAddKernelNode(&node, loop.bodies[0], &after, 1, &launch));
}

cudaGraphExec_t instantiate(cudaGraph_t graph) {
  cudaGraphExec_t executable;
  CHECK(cudaGraphInstantiate(&executable, graph));
  return executable;
}

void launch(cudaGraphExec_t executable) {
  for (int time = 0; time < 2; time++) CHECK(cudaGraphLaunch(executable, stream));
  CHECK(cudaStreamSynchronize(stream));
}

cudaError_t update(cudaGraphExec_t executable, cudaGraph_t graph) {
  cudaGraphExecUpdateResultInfo result;
  cudaGraphExecUpdate(executable, graph, &result);
  return cudaGetLastError();
}

cudaGraph_t nested(int base) {
  cudaGraph_t middle = empty(), graph = empty();
  auto inner = add_child(middle, "inner", chain(base + 1, 2), {add(middle, base + 3)});
  add(middle, base + 4, {inner});
  auto first = add_child(graph, "first", middle, {add(graph, base + 5)});
  auto second = add_child(graph, "second", chain(base + 6, 3), {first});
  add(graph, base + 9, {second});
  return graph;
}

cudaGraph_t conditionals(int base) {
  cudaGraph_t graph = empty();
  auto before = add_child(graph, "before", chain(base + 1, 2));
  auto branch = add_conditional(graph, cudaGraphCondTypeIf, 2, 0, {before});
  add(branch.bodies[0], base + 3);
  add(branch.bodies[1], base + 5, {add(branch.bodies[1], base + 4)});
  auto choice = add_conditional(graph, cudaGraphCondTypeSwitch, 3, 1, {branch.node});
  for (int body = 2; body >= 0; body--) add(choice.bodies[body], base + 6 + body);
  auto loop = add_conditional(graph, cudaGraphCondTypeWhile, 1, 1, {choice.node});
  auto in_loop = add_child(loop.bodies[0], "in_loop", chain(base + 10, 2), {add(loop.bodies[0], base + 9)});
  auto inner = add_conditional(loop.bodies[0], cudaGraphCondTypeIf, 1, 1, {in_loop});
  add(inner.bodies[0], base + 12);
  end_loop(loop, base + 13, 3, inner.node);
  add(graph, base + 16, {add_child(graph, "after", chain(base + 14, 2), {loop.node})});
  return graph;
}

void children() {
  auto executable = instantiate(nested(100));
  launch(executable);
  CHECK(update(executable, nested(120)));
  launch(executable);
}

void edited_child() {
  cudaGraph_t graph = empty(), original = chain(141, 2), inside;
  auto holder = add_child(graph, "child", original);
  add(original, 143);
  CHECK(cudaGraphChildGraphNodeGetGraph(holder, &inside));
  add(inside, 144);
  launch(instantiate(graph));
}

void replaced_child() {
  cudaGraph_t graph = empty();
  auto holder = add_child(graph, "child", chain(151, 2), {add(graph, 150)});
  auto executable = instantiate(graph);
  launch(executable);
  CHECK(cudaGraphExecChildGraphNodeSetParams(executable, holder, chain(155, 2)));
  launch(executable);
}

void bodies() {
  auto executable = instantiate(conditionals(200));
  launch(executable);
  CHECK(update(executable, conditionals(220)));
  launch(executable);
}

void only_a_body() {
  cudaGraph_t graph = empty();
  auto loop = add_conditional(graph, cudaGraphCondTypeWhile, 1, 1, {});
  end_loop(loop, 252, 3, add(loop.bodies[0], 251));
  launch(instantiate(graph));
}

void removed_nodes() {
  cudaGraph_t graph = empty(), clone;
  auto first = add(graph, 301), removed = add(graph, 302);
  auto child = add_child(graph, "child", chain(305, 2), {add(graph, 303, {first})});
  CHECK(cudaGraphDestroyNode(removed));
  add(graph, 304, {child});
  launch(instantiate(graph));
  CHECK(cudaGraphClone(&clone, graph));
  CHECK(cudaGraphDestroy(graph));
  add(clone, 307);
  auto executable = instantiate(clone);
  CHECK(cudaGraphDestroy(clone));
  launch(executable);
}

// The driver pairs the nodes of an update by their edges, and not by the order in which they were made.
void update_in_another_order() {
  cudaGraph_t graph = empty(), next = empty();
  auto root = add(graph, 401), left = add(graph, 402, {root}), right = add(graph, 403, {root});
  add(graph, 404, {left, right});
  auto executable = instantiate(graph);
  launch(executable);
  root = add(next, 411), right = add(next, 413, {root}), left = add(next, 412, {root});
  add(next, 414, {left, right});
  CHECK(update(executable, next));
  launch(executable);
  if (update(executable, chain(421, 5)) == cudaSuccess) std::exit(1);
  launch(executable);
}

void changed_nodes() {
  cudaGraph_t graph = empty();
  auto first = add(graph, 501), second = add(graph, 502, {first}), third = add(graph, 503, {second});
  auto executable = instantiate(graph);
  launch(executable);
  auto wider = params(501, work, 64), replaced = params(512, other_work), later = params(523, other_work);
  CHECK(cudaGraphExecKernelNodeSetParams(executable, first, &wider));
  {
    Range range(512);
    CHECK(cudaGraphExecKernelNodeSetParams(executable, second, &replaced));
  }
  launch(executable);
  CHECK(cudaGraphNodeSetEnabled(executable, first, 0));
  launch(executable);
  {
    Range range(523);
    CHECK(cudaGraphKernelNodeSetParams(third, &later));
  }
  launch(executable);
  launch(instantiate(graph));
}

void kinds_of_range() {
  nvtxDomainHandle_t domain = nvtxDomainCreateA("library");
  nvtxEventAttributes_t registered = {NVTX_VERSION, NVTX_EVENT_ATTRIB_STRUCT_SIZE};
  registered.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  registered.message.registered = nvtxDomainRegisterStringA(domain, "n601");
  auto run = [&] {
    nvtxRangePushA("ends_first");
    nvtxDomainRangePushEx(domain, &registered);
    nvtxRangePop();
    work<<<601, 1, 0, stream>>>();
    nvtxDomainRangePop(domain);
    nvtxRangePushW(L"n602");
    work<<<602, 1, 0, stream>>>();
    nvtxRangePop();
    auto started = nvtxRangeStartA("n603");
    work<<<603, 1, 0, stream>>>();
    nvtxRangeEnd(started);
  };
  run();
  cudaGraph_t graph;
  CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  run();
  CHECK(cudaStreamEndCapture(stream, &graph));
  launch(instantiate(graph));
}

int main() {
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMalloc(&counters, sizeof(int)));
  CHECK(cudaMemset(counters, 0, sizeof(int)));
  for (auto scenario : {children, edited_child, replaced_child, only_a_body, removed_nodes, update_in_another_order,
                        changed_nodes, kinds_of_range, bodies}) {
    scenario();
  }
}
