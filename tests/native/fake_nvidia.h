// What a test program can do on the fake driver. A graph is a chain of kernels, and a kernel is known by its grid.
#pragma once

#include <cstdint>

struct FakeGraph;

extern "C" {
int cuInit(unsigned flags);
FakeGraph* fake_graph();
void fake_add_kernel(FakeGraph* graph, uint32_t grid);
FakeGraph* fake_instantiate(FakeGraph* graph);
void fake_launch(FakeGraph* executable);
void fake_kernel(uint32_t grid);
void fake_push(const char* name);
void fake_pop();
}
