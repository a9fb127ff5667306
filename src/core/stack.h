#pragma once

#include <pthread.h>

#include <cstddef>
#include <cstdint>

namespace pullback {

/// The bytes left on this thread's stack, or a huge number if that is not known.
inline size_t stack_room() {
  thread_local const uintptr_t lowest = [] {
    pthread_attr_t attributes;
    void* address = nullptr;
    size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstack(&attributes, &address, &size);
      pthread_attr_destroy(&attributes);
    }
    return reinterpret_cast<uintptr_t>(address);
  }();
  return reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - lowest;
}

}  // namespace pullback
