// Jacobi iteration in a CUDA graph. Its only concession to profiling is a few NVTX ranges.
//
//     nvcc examples/solver.cu -o solver
//     kernelmark run ./solver
#include <cuda_runtime.h>

#include <cstdio>
#include <nvtx3/nvtx3.hpp>

constexpr int kSide = 2048;

__global__ void relax(const float* from, float* to) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y, at = y * kSide + x;
  if (x > 0 && x < kSide - 1 && y > 0 && y < kSide - 1) {
    to[at] = (from[at - 1] + from[at + 1] + from[at - kSide] + from[at + kSide]) / 4;
  }
}

__global__ void heat_top_edge(float* plate) { plate[blockIdx.x * blockDim.x + threadIdx.x] = 1; }

__global__ void sum_changes(const float* before, const float* after, float* sum) {
  const int at = blockIdx.y * kSide + blockIdx.x * blockDim.x + threadIdx.x;
  if (const float change = fabsf(after[at] - before[at]); change > 1e-6f) atomicAdd(sum, change);
}

int main() {
  const dim3 block(256), row(kSide / 256), plate(kSide / 256, kSide);
  float *even, *odd, *change;
  for (float** values : {&even, &odd, &change}) {
    cudaMalloc(values, kSide * kSide * sizeof(float));
    cudaMemset(*values, 0, kSide * kSide * sizeof(float));
  }
  cudaStream_t stream;
  cudaStreamCreate(&stream);

  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  {
    nvtx3::scoped_range range("boundary");
    for (float* values : {even, odd}) heat_top_edge<<<row, block, 0, stream>>>(values);
  }
  {
    nvtx3::scoped_range range("smooth");
    for (int sweep = 0; sweep < 5; sweep++) {
      relax<<<plate, block, 0, stream>>>(even, odd);
      relax<<<plate, block, 0, stream>>>(odd, even);
    }
  }
  {
    nvtx3::scoped_range range("residual");
    cudaMemsetAsync(change, 0, sizeof(float), stream);
    sum_changes<<<plate, block, 0, stream>>>(odd, even, change);
  }
  cudaGraph_t graph;
  cudaGraphExec_t iteration;
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&iteration, graph);

  float residual = 0;
  for (int step = 0; step < 200; step++) {
    cudaGraphLaunch(iteration, stream);
    nvtx3::scoped_range range("check");
    cudaMemcpyAsync(&residual, change, sizeof(float), cudaMemcpyDeviceToHost, stream);
    cudaStreamSynchronize(stream);
  }
  const cudaError_t status = cudaGetLastError();
  std::printf("residual %.1f: %s\n", residual, cudaGetErrorString(status));
  return status;
}
