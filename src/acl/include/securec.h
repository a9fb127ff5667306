/* The two bounds-checked memory functions that aclnn programs use. */
#pragma once

#include <errno.h>
#include <string.h>

typedef int errno_t;

#ifndef EOK
#define EOK 0
#endif

/* Writes nothing and returns EINVAL for a null pointer, or ERANGE if count exceeds destMax. */
static inline errno_t memcpy_s(void* dest, size_t destMax, const void* src, size_t count) {
  if (!dest || !src) return EINVAL;
  if (count > destMax) return ERANGE;
  memmove(dest, src, count);
  return EOK;
}

/* Fails as memcpy_s does. */
static inline errno_t memset_s(void* dest, size_t destMax, int c, size_t count) {
  if (!dest) return EINVAL;
  if (count > destMax) return ERANGE;
  memset(dest, c, count);
  return EOK;
}
