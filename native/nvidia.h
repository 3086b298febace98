// The functions of the driver and of CUPTI that this library calls, found at run time.
#pragma once

#include <dlfcn.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

#include "nvidia_abi.h"

namespace km {

// Gives the address of a library's function, or null.
using FindFunction = std::function<void*(const char* name)>;

inline FindFunction functions_of(void* library) {
  if (library == nullptr) throw std::runtime_error("No libcupti was found. Run `kernelmark doctor` for the fix.");
  return [library](const char* name) { return dlsym(library, name); };
}

class SharedLibrary {
 protected:
  explicit SharedLibrary(FindFunction find) : find_(std::move(find)) {}

  // Converts to any function pointer.
  struct Address {
    void* address;
    template <typename Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  Address required(const char* name) const {
    void* address = find_(name);
    if (address == nullptr) {
      throw std::runtime_error(std::string(name) + " is missing. It takes a driver and a CUPTI of CUDA 12.3 or newer.");
    }
    return {address};
  }

 private:
  FindFunction find_;
};

struct Cupti : SharedLibrary {
  static constexpr uint32_t kMostCallbacks = 2000;

  explicit Cupti(FindFunction find) : SharedLibrary(std::move(find)) {}

  int (*get_version)(uint32_t*) = required("cuptiGetVersion");
  int (*subscribe)(Handle*, Callback, void*) = required("cuptiSubscribe");
  int (*unsubscribe)(Handle) = required("cuptiUnsubscribe");
  int (*enable_callback)(uint32_t, Handle, int domain, uint32_t) = required("cuptiEnableCallback");
  int (*callback_name)(int domain, uint32_t, const char**) = required("cuptiGetCallbackName");
  int (*timestamp)(uint64_t*) = required("cuptiGetTimestamp");
  int (*set_clock)(uint64_t (*)()) = required("cuptiActivityRegisterTimestampCallback");
  int (*set_buffer_callbacks)(BufferRequested, BufferCompleted) = required("cuptiActivityRegisterCallbacks");
  int (*set_attribute)(int attribute, size_t* bytes, void* value) = required("cuptiActivitySetAttribute");
  int (*enable)(uint32_t kind) = required("cuptiActivityEnable");
  int (*disable)(uint32_t kind) = required("cuptiActivityDisable");
  int (*flush)(uint32_t flags) = required("cuptiActivityFlushAll");
  int (*dropped)(Handle, uint32_t, size_t*) = required("cuptiActivityGetNumDroppedRecords");
  NextRecord next_record = required("cuptiActivityGetNextRecord");

  [[nodiscard]] uint32_t version() const {
    uint32_t number = 0;
    get_version(&number);
    return number;
  }

  // `visit` gets each call's callback id and name.
  template <typename Visit>
  void for_each_call(int domain, const Visit& visit) const {
    const char* name = nullptr;
    for (uint32_t id = 1; id < kMostCallbacks && callback_name(domain, id, &name) == 0; ++id) visit(id, name);
  }
};

// CUPTI has these from CUDA 12.3 on. Only injection needs them.
struct GraphIds : SharedLibrary {
  explicit GraphIds(FindFunction find) : SharedLibrary(std::move(find)) {}

  int (*node_id)(Handle, uint64_t*) = required("cuptiGetGraphNodeId");
  int (*executable_id)(Handle, uint32_t*) = required("cuptiGetGraphExecId");
};

// None of these changes anything.
struct Driver : SharedLibrary {
  explicit Driver(FindFunction find) : SharedLibrary(std::move(find)) {}

  int (*version)(int*) = required("cuDriverGetVersion");
  int (*device_name)(char*, int room, int device) = required("cuDeviceGetName");
  int (*nodes)(Handle graph, Handle*, size_t*) = required("cuGraphGetNodes");
  int (*node_type)(Handle node, int*) = required("cuGraphNodeGetType");
  int (*dependencies)(Handle node, Handle*, uint64_t* edge_data, size_t*) = required("cuGraphNodeGetDependencies_v2");
  int (*kernel_params)(Handle node, KernelParams*) = required("cuGraphKernelNodeGetParams_v2");
  int (*function_name)(const char**, Handle) = required("cuFuncGetName");
  int (*kernel_name)(const char**, Handle) = required("cuKernelGetName");
};

}  // namespace km
