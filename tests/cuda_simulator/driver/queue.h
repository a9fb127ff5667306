// The streams of a context. Work runs only when something waits for it, and then only the work that it depends on.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

namespace pullback::simulator {

struct Stream;

// Reached once a stream has finished its first `count` operations.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;

  bool reached() const;
};
using Marks = std::vector<Mark>;

// Does some of an operation, subtracts the cost from the budget, and returns whether it is finished.
using Work = std::function<bool(int64_t& budget)>;

struct Stream {
  struct Operation {
    Marks after;
    Work work;
  };

  bool blocking = true;
  uint64_t finished = 0;
  std::deque<Operation> pending;
};

class Queue {
 public:
  const std::shared_ptr<Stream>& legacy() const { return legacy_; }

  // `work` may be empty.
  Mark add(const std::shared_ptr<Stream>& stream, Work work, Marks after = {});
  // What a wait for this stream waits for.
  Marks ends_of(const std::shared_ptr<Stream>& stream);
  Marks all_ends();

  // Returns whether the mark has been reached.
  static bool advance(const Mark& mark, int64_t& budget);
  void abandon();
  int64_t pending() const;

 private:
  void forget_idle_streams();

  std::shared_ptr<Stream> legacy_ = std::make_shared<Stream>();
  // All that have pending work, even those whose handle has been destroyed.
  std::vector<std::shared_ptr<Stream>> busy_;
};

}  // namespace pullback::simulator
