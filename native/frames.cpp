// For reading other threads' Python frames: see adapters/frames.py.
#include "library.h"

// The first three are PyGC_Disable, PyGC_Enable and PyObject_CallObject. The GIL is held throughout, so no other
// thread finds the collector switched off, and none can switch it meanwhile.
KM_EXPORT void* km_call_without_collection(int (*disable)(), int (*enable)(), void* (*call)(void*, void*),
                                           void* function, void* arguments) {
  const bool was_enabled = disable() != 0;
  void* result = call(function, arguments);
  if (was_enabled) enable();
  return result;
}
