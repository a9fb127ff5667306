#include "acl/tests/support.h"

#include <cstdlib>
#include <deque>
#include <mutex>

namespace pullback::acl::test {
namespace {

void set_variable(const char* name, const char* value) {
  EXPECT_EQ(value == nullptr ? unsetenv(name) : setenv(name, value, 1), 0);
}

}  // namespace

std::string newest_message() {
  const char* recent = aclGetRecentErrMsg();
  const std::string messages = recent == nullptr ? "" : recent;
  return messages.substr(0, messages.find('\n'));
}

testing::AssertionResult succeeded(int status) {
  if (status == ACL_SUCCESS) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "got " << status << ": " << newest_message();
}

testing::AssertionResult refused(int status, int code, const std::string& text) {
  const std::string message = newest_message();
  if (status == code && message.find(text) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "wanted " << code << " and \"" << text << "\", got " << status << ": "
                                     << message;
}

Variable::Variable(const char* name, const char* value) : name_(name) {
  if (const char* previous = std::getenv(name)) previous_ = previous;
  set_variable(name, value);
}

Variable::~Variable() { set_variable(name_, previous_ ? previous_->c_str() : nullptr); }

void OnDevice::SetUp() {
  aclGetRecentErrMsg();
  ASSERT_OK(aclInit(nullptr));
  ASSERT_OK(aclrtSetDevice(0));
  stream = new_stream();
}

void OnDevice::TearDown() {
  EXPECT_OK(aclrtResetDeviceForce(0));
  EXPECT_OK(aclFinalize());
}

aclrtStream OnDevice::new_stream() {
  aclrtStream created = nullptr;
  EXPECT_OK(aclrtCreateStream(&created));
  return created;
}

// Destroying the promise ends the wait.
Gate::Gate(aclrtStream stream) : keeper_(std::make_unique<std::promise<void>>()) {
  EXPECT_OK(launch(stream, [opened = keeper_->get_future().share()] { opened.wait(); }));
}

int launch(aclrtStream stream, std::function<void()> work) {
  using Work = std::function<void()>;
  // Kept for good, since a stream may drop the work, and static destructors launch some too.
  static auto& kept = *new std::deque<Work>;
  static std::mutex mutex;
  std::unique_lock lock(mutex);
  Work* address = &kept.emplace_back(std::move(work));
  lock.unlock();
  return aclrtLaunchHostFunc(stream, [](void* pointer) { (*static_cast<Work*>(pointer))(); }, address);
}

bool is_busy(aclrtStream stream) {
  aclrtStreamStatus status = ACL_STREAM_STATUS_RESERVED;
  EXPECT_OK(aclrtStreamQuery(stream, &status));
  return status != ACL_STREAM_STATUS_COMPLETE;
}

Block::Block(size_t bytes, int fill, Place place) : bytes_(bytes), place_(place) {
  EXPECT_OK(place == Device ? aclrtMalloc(&data_, bytes, ACL_MEM_MALLOC_HUGE_FIRST) : aclrtMallocHost(&data_, bytes));
  EXPECT_OK(aclrtMemset(data_, bytes, fill, bytes));
}

Block::~Block() { EXPECT_OK(place_ == Device ? aclrtFree(data_) : aclrtFreeHost(data_)); }

std::string Block::text() const {
  std::string contents(bytes_, '\0');
  EXPECT_OK(aclrtMemcpy(contents.data(), bytes_, data_, bytes_, ACL_MEMCPY_DEVICE_TO_HOST));
  return contents;
}

}  // namespace pullback::acl::test
