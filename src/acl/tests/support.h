// What the tests of the runtime and of the operators share. They use the public headers alone.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <string>

#include "acl/acl.h"
#include "aclnn/aclnn_base.h"

#define EXPECT_OK(call) EXPECT_TRUE(pullback::acl::test::succeeded(call))
#define ASSERT_OK(call) ASSERT_TRUE(pullback::acl::test::succeeded(call))
#define EXPECT_REFUSED(call, code, text) EXPECT_TRUE(pullback::acl::test::refused(call, code, text))

namespace pullback::acl::test {

std::string newest_message();
testing::AssertionResult succeeded(int status);
/// Whether the status is `code` and the thread's newest message contains `text`.
testing::AssertionResult refused(int status, int code, const std::string& text);

/// Sets or, with null, removes an environment variable for a scope.
class Variable {
 public:
  Variable(const char* name, const char* value);
  ~Variable();

 private:
  const char* name_;
  std::optional<std::string> previous_;
};

/// Device 0 and an asynchronous stream, whatever the environment says.
class OnDevice : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;
  static aclrtStream new_stream();

  aclrtStream stream = nullptr;

 private:
  Variable asynchronous_{"ASCEND_LAUNCH_BLOCKING", nullptr};
};

/// Holds up a stream until it is opened, which lets a test see the queue standing still without relying on timing.
class Gate {
 public:
  explicit Gate(aclrtStream stream);
  ~Gate() { open(); }
  void open() { keeper_.reset(); }

 private:
  std::unique_ptr<std::promise<void>> keeper_;
};

/// Queues a host function.
int launch(aclrtStream stream, std::function<void()> work);

bool is_busy(aclrtStream stream);

/// Memory from aclrtMalloc or aclrtMallocHost, filled with one byte.
class Block {
 public:
  enum Place { Device, Pinned };
  Block(size_t bytes, int fill, Place place = Device);
  Block(const Block&) = delete;
  ~Block();

  operator char*() const { return static_cast<char*>(data_); }
  /// The contents now, without waiting for any stream.
  std::string text() const;

 private:
  size_t bytes_;
  Place place_;
  void* data_ = nullptr;
};

}  // namespace pullback::acl::test
