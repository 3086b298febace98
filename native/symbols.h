// Finds functions by name in libraries that this one is not linked against.
#pragma once

#include <dlfcn.h>

namespace km {

// Sets function pointers one after another, and remembers the first name that was not found.
struct SymbolBinder {
  void* library;
  const char* missing = nullptr;

  template <typename Function>
  void operator()(Function*& function, const char* symbol) {
    function = reinterpret_cast<Function*>(dlsym(library, symbol));
    if (function == nullptr && missing == nullptr) missing = symbol;
  }
};

}  // namespace km
