// `chain NODES LAUNCHES PAUSE` builds a chain of kernels, each in a range, waits PAUSE seconds after some launches,
// and prints its own timings as JSON.
#include <cuda_runtime.h>
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

__global__ void work() {}

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

int main(int, char** arguments) {
  const int nodes = std::atoi(arguments[1]), launches = std::atoi(arguments[2]), pause = std::atoi(arguments[3]);
  cudaStream_t stream;
  cudaStreamCreate(&stream);
  cudaGraphExec_t executable;
  double build = 1e9;
  for (int trial = 0; trial < 5; trial++) {
    const double start = now();
    cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    for (int node = 0; node < nodes; node++) {
      nvtxRangePushA(("layer" + std::to_string(node / 10)).c_str());
      work<<<1, 1, 0, stream>>>();
      nvtxRangePop();
    }
    cudaGraph_t graph;
    cudaStreamEndCapture(stream, &graph);
    cudaGraphInstantiate(&executable, graph);
    build = std::min(build, now() - start);
  }
  const auto median_launch = [&] {
    std::vector<double> times;
    for (int launch = 0; launch < launches; launch++) {
      const double start = now();
      cudaGraphLaunch(executable, stream);
      times.push_back(now() - start);
      cudaStreamSynchronize(stream);
    }
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
  };
  const double early = median_launch();
  sleep(pause);
  const double late = pause > 0 ? median_launch() : early;
  std::printf("{\"build\": %g, \"early\": %g, \"late\": %g, \"end\": %.6f}\n", build, early, late, now());
  return cudaGetLastError();
}
