// Runs aclnnModulate and aclnnModulateBackward, checks the gradients against finite differences, and shows what a
// refused call says. It is ordinary AscendCL code:
//
//   g++ -std=c++17 modulate_gradient.cc -I$ASCEND_HOME_PATH/include -L$ASCEND_HOME_PATH/lib64
//       -lascendcl -lopapi -lnnopbase
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "acl/acl.h"
#include "aclnnop/aclnn_modulate.h"
#include "aclnnop/aclnn_modulate_backward.h"

namespace {

using Shape = std::vector<int64_t>;
using Values = std::vector<float>;

const char* recent_error() {
  const char* message = aclGetRecentErrMsg();
  return message == nullptr ? "no message" : message;
}

void check(int status) {
  if (status == ACL_SUCCESS) return;
  std::fprintf(stderr, "%s\n", recent_error());
  std::exit(EXIT_FAILURE);
}

size_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies<>());
}

// A dense float tensor in device memory.
class DeviceTensor {
 public:
  explicit DeviceTensor(const Shape& shape) : bytes_(count_of(shape) * sizeof(float)) {
    check(aclrtMalloc(&data_, bytes_, ACL_MEM_MALLOC_HUGE_FIRST));
    tensor_ = aclCreateTensor(shape.data(), shape.size(), ACL_FLOAT, nullptr, 0, ACL_FORMAT_ND, shape.data(),
                              shape.size(), data_);
  }
  DeviceTensor(const Shape& shape, const Values& values) : DeviceTensor(shape) {
    check(aclrtMemcpy(data_, bytes_, values.data(), values.size() * sizeof(float), ACL_MEMCPY_HOST_TO_DEVICE));
  }
  DeviceTensor(const DeviceTensor&) = delete;
  DeviceTensor& operator=(const DeviceTensor&) = delete;
  ~DeviceTensor() {
    aclDestroyTensor(tensor_);
    aclrtFree(data_);
  }

  operator aclTensor*() const { return tensor_; }

  Values download() const {
    Values values(bytes_ / sizeof(float));
    check(aclrtMemcpy(values.data(), bytes_, data_, bytes_, ACL_MEMCPY_DEVICE_TO_HOST));
    return values;
  }

 private:
  size_t bytes_;
  void* data_ = nullptr;
  aclTensor* tensor_;
};

// Every operator has two phases: one checks the arguments and sizes the workspace, the other queues the work.
template <class FirstPhase, class SecondPhase, class... Arguments>
void run(aclrtStream stream, FirstPhase first_phase, SecondPhase second_phase, const Arguments&... arguments) {
  uint64_t workspace_size = 0;
  aclOpExecutor* executor = nullptr;
  check(first_phase(arguments..., &workspace_size, &executor));
  void* workspace = nullptr;
  if (workspace_size > 0) check(aclrtMalloc(&workspace, workspace_size, ACL_MEM_MALLOC_HUGE_FIRST));
  check(second_phase(workspace, workspace_size, executor, stream));
  // Neither a copy nor a free waits for the stream.
  check(aclrtSynchronizeStream(stream));
  if (workspace != nullptr) check(aclrtFree(workspace));
}

Values random_values(const Shape& shape, std::mt19937& generator) {
  std::uniform_real_distribution<float> distribution(-1, 1);
  Values values(count_of(shape));
  for (float& value : values) value = distribution(generator);
  return values;
}

// The loss is linear in each single value, so a whole step has no truncation error and little rounding error.
bool matches_differences(const char* name, const Values& gradient, Values& values,
                         const std::function<double()>& loss) {
  const double base = loss();
  double worst = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    const float original = values[i];
    values[i] += 1;
    const double error = std::abs(loss() - base - gradient[i]);
    worst = std::isnan(error) ? error : std::max(worst, error);
    values[i] = original;
  }
  const bool matches = worst < 1e-5;
  std::printf("  %-10s %3zu values, largest error %.1e  %s\n", name, values.size(), worst, matches ? "ok" : "WRONG");
  return matches;
}

bool gradients_are_right(aclrtStream stream) {
  const Shape tokens = {2, 5, 8};  // [batch, length, features]
  const Shape features = {2, 8};
  std::mt19937 generator(1);
  Values x = random_values(tokens, generator);
  Values scale = random_values(features, generator);
  Values shift = random_values(features, generator);
  const Values weights = random_values(tokens, generator);

  const auto loss = [&] {
    const DeviceTensor y(tokens);
    run(stream, aclnnModulateGetWorkspaceSize, aclnnModulate, DeviceTensor(tokens, x), DeviceTensor(features, scale),
        DeviceTensor(features, shift), y);
    const Values result = y.download();
    return std::inner_product(result.begin(), result.end(), weights.begin(), 0.0);
  };

  // The forward multiplies by 1 + scale, but the published backward by the scale that it is given. So add the 1 here.
  Values factor = scale;
  for (float& value : factor) value += 1;
  const DeviceTensor grad_x(tokens), grad_scale(features), grad_shift(features);
  run(stream, aclnnModulateBackwardGetWorkspaceSize, aclnnModulateBackward, DeviceTensor(tokens, weights),
      DeviceTensor(tokens, x), DeviceTensor(features, factor), DeviceTensor(features, shift), grad_x, grad_scale,
      grad_shift);

  std::printf("aclnnModulateBackward against finite differences of aclnnModulate:\n");
  bool right = matches_differences("grad_input", grad_x.download(), x, loss);
  right &= matches_differences("grad_scale", grad_scale.download(), scale, loss);
  right &= matches_differences("grad_shift", grad_shift.download(), shift, loss);
  return right;
}

bool wrong_shape_is_refused() {
  const DeviceTensor x({2, 5, 8}), scale({2, 7}), y({2, 5, 8});
  uint64_t workspace_size = 0;
  aclOpExecutor* executor = nullptr;
  const aclnnStatus status = aclnnModulateGetWorkspaceSize(x, scale, nullptr, y, &workspace_size, &executor);
  std::printf("A mistake is explained at the call that made it:\n  %s\n", recent_error());
  return status != ACL_SUCCESS;
}

}  // namespace

int main() {
  aclrtStream stream = nullptr;
  check(aclInit(nullptr));
  check(aclrtSetDevice(0));
  check(aclrtCreateStream(&stream));

  const bool passed = gradients_are_right(stream) && wrong_shape_is_refused();

  check(aclrtDestroyStream(stream));
  check(aclrtResetDevice(0));
  check(aclFinalize());
  return passed ? EXIT_SUCCESS : EXIT_FAILURE;
}
