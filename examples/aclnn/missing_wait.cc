// A program with a mistake for `pullback check` to find: it copies a result without synchronising the stream.
#include <cstdio>

#include "acl/acl.h"
#include "aclnnop/aclnn_slice.h"

int main() {
  aclInit(nullptr);
  aclrtSetDevice(0);
  float values[] = {1, 2, 3, 4};
  const int64_t four = 4, two = 2;
  void *x_data = nullptr, *y_data = nullptr, *workspace = nullptr;
  aclrtMalloc(&x_data, 16, ACL_MEM_MALLOC_HUGE_FIRST);
  aclrtMalloc(&y_data, 8, ACL_MEM_MALLOC_HUGE_FIRST);
  aclrtMemcpy(x_data, 16, values, 16, ACL_MEMCPY_HOST_TO_DEVICE);
  aclTensor* x = aclCreateTensor(&four, 1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, &four, 1, x_data);
  aclTensor* y = aclCreateTensor(&two, 1, ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, &two, 1, y_data);

  uint64_t size = 0;
  aclOpExecutor* executor = nullptr;
  aclnnSliceGetWorkspaceSize(x, 0, 2, 4, 1, y, &size, &executor);
  if (size > 0) aclrtMalloc(&workspace, size, ACL_MEM_MALLOC_HUGE_FIRST);
  aclnnSlice(workspace, size, executor, nullptr);
  aclrtMemcpy(values, 16, y_data, 8, ACL_MEMCPY_DEVICE_TO_HOST);
  aclrtSynchronizeStream(nullptr);  // One line too late.
  std::printf("%g %g\n", values[0], values[1]);

  aclDestroyTensor(x);
  aclDestroyTensor(y);
  aclrtFree(x_data);
  aclrtFree(y_data);
  if (size > 0) aclrtFree(workspace);
  aclrtResetDevice(0);
  aclFinalize();
}
