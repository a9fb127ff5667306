#include "runtime/launch/launcher.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <exception>
#include <iostream>
#include <map>
#include <mutex>

#include "core/fail.h"
#include "core/parallel.h"
#include "core/rounding.h"

namespace pullback::runtime {
namespace {

using compiler::Access;
using compiler::Concurrency;
using compiler::Context;
using compiler::kPlanes;
using compiler::PartialSum;
using compiler::Sharing;

// Chunks depend on the task and its range alone, so that reductions add in the same order on any number of threads.
constexpr double kWorkPerChunk = 10'000;
constexpr int64_t kMaxChunks = 1024;

// In the units of `Cost` times groups.
constexpr double kWorkPerPoll = 2e6;

// Merging this many elements of a copy costs about as much as one atomic addition.
constexpr double kMergesPerAtomic = 16;

}  // namespace

// One run of one task.
class Launcher::Run final : public compiler::Monitor {
 public:
  Run(Launcher& launcher, Runnable& runnable, const Launch& launch, int64_t groups)
      : launcher_(launcher), runnable_(runnable), task_(runnable.analysed()), launch_(launch), groups_(groups) {}

  void execute() {
    const double cost = std::max(task_.cost.operations, 1.0);
    const double chunk_work = std::min(kWorkPerChunk, launcher_.options_.work_per_thread);
    groups_per_chunk_ = std::max(static_cast<int64_t>(std::ceil(chunk_work / cost)), divide_up(groups_, kMaxChunks));
    if (runs_backwards()) groups_per_chunk_ = 1;
    chunks_ = divide_up(groups_, groups_per_chunk_);
    work_per_chunk_ = cost * static_cast<double>(std::min(groups_, groups_per_chunk_));
    workers_ = choose_workers(cost * static_cast<double>(groups_));

    bind_arrays();
    const compiler::Executable& executable =
        runnable_.executable(launch_.parameters, launch_.range, !launch_.watched.empty(), plan_sharing());
    if (std::ssize(launcher_.workers_) < workers_) launcher_.workers_.resize(workers_);
    if (launch_.kept != nullptr && std::ssize(*launch_.kept) < workers_) launch_.kept->resize(workers_);
    for (int worker = 0; worker < workers_; ++worker) prepare(worker);
    if (workers_ == 1) {
      run_alone(executable);
    } else {
      run_together(executable);
    }
    for (int worker = 0; launch_.kept != nullptr && worker < workers_; ++worker) {
      Arena& arena = (*launch_.kept)[worker];
      arena.take(launcher_.workers_[worker].context.kept_next - arena.room().data());
    }
    print_in_order();
    if (failure_) std::rethrow_exception(failure_);
    if (exhausted_) std::rethrow_exception(exhausted_);
  }

  uint32_t admit(int number, const int32_t* indices, int lanes, uint32_t active) noexcept override {
    const Access& access = task_.accesses.all()[number];
    uint32_t admitted = 0;
    guarded([&] {
      for (int lane = 0; lane < lanes; ++lane) {
        if ((active >> lane & 1) == 0) continue;
        std::array<int32_t, compiler::kMaxAxes> element{};
        for (size_t axis = 0; axis < access.indices.size(); ++axis) element[axis] = indices[axis * lanes + lane];
        if (admit_lane(access, element)) admitted |= 1U << lane;
      }
    });
    return admitted;
  }

  bool grow_stack(Context& context, size_t used, size_t needed) noexcept override {
    return guarded([&] {
      Memory larger(std::max<size_t>(2 * needed, 4096));
      std::copy_n(context.stack, used, larger.data());
      Memory& stack = launcher_.workers_[context.worker].stack = std::move(larger);
      context.stack = stack.data();
      context.stack_end = stack.data() + stack.size();
    });
  }

  bool grow_kept(Context& context, size_t used, size_t needed) noexcept override {
    return guarded([&] {
      Arena& arena = (*launch_.kept)[context.worker];
      arena.take(context.kept_next - arena.room().data());
      try {
        arena.reserve(2 * needed);
        std::copy_n(context.kept_next, used, arena.room().data());
      } catch (const OutOfMemory&) {
        // What was kept is lost either way. Writing over it lets the task finish, so that its fields are whole.
        arena.rewind();
        context.kept_next = context.kept_end = arena.room().data();
        if (arena.room().size() < needed) throw;
        exhausted_ = std::current_exception();
      }
      context.kept_next = arena.room().data();
      context.kept_end = context.kept_next + arena.room().size();
    });
  }

  void report(int number, const Scalar* values, int64_t iteration) noexcept override {
    const compiler::Message& message = task_.signature.messages[number];
    if (failed_ || (launch_.muted && !message.fatal)) return;
    guarded([&] {
      std::string text = message.fill({values, message.types.size()});
      if (message.fatal) {
        fail<FailedAssertion>("{}\n{}", text, task_.signature.positions[message.position].to_string());
      }
      printed_.emplace(iteration, std::move(text));
      if (workers_ == 1 && runnable_.tiling().lanes == 1) print_in_order();
    });
  }

  bool poll(Context& context) noexcept override {
    if (context.worker == 0) poll_user();
    return !failed_;
  }

 private:
  void poll_user() {
    launcher_.work_since_poll_ = 0;
    if (launcher_.options_.poll && !failed_) guarded(launcher_.options_.poll);
  }

  void print_in_order() {
    if (printed_.empty()) return;
    std::string all;
    for (const auto& [iteration, text] : std::exchange(printed_, {})) all += text;
    if (launcher_.options_.print) return launcher_.options_.print(all);
    std::cout << all;
  }

  // Runs one callback at a time, and holds its exception until the threads have finished.
  template <class Action>
  bool guarded(const Action& action) noexcept {
    try {
      const std::scoped_lock lock(mutex_);
      action();
      return true;
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
      return false;
    }
  }

  bool runs_backwards() const { return task_.task.is_reverse && task_.task.ordered; }
  bool is_watched(int buffer) const { return !launch_.watched.empty() && launch_.watched[buffer] != 0; }

  bool admit_lane(const Access& access, const std::array<int32_t, compiler::kMaxAxes>& element) {
    const compiler::Layout& layout = task_.buffer_of(access).layout;
    const std::optional<int64_t> cell = layout.cell(element);
    const bool stray = !layout.within_axes(element);
    if (!cell || (stray && launcher_.options_.checks_indices())) {
      report_out_of_range(access, element);
      return false;
    }
    if (stray) note_stray(access, *cell);
    if (launch_.observe && (stray || is_watched(access.place().buffer))) launch_.observe(access, *cell, stray);
    return true;
  }

  // The code was built on accesses that differ along some axis never meeting. A tape makes an error of that itself.
  void note_stray(const Access& access, int64_t cell) {
    strayed_ = runnable_.has_strayed = true;
    const bool unguarded = workers_ > 1 && access.instruction->op == compiler::Op::Atomic &&
                           task_.sharing[access.number] == Sharing::Owned;
    if (task_.task.is_reverse) return;
    if (!unguarded &&
        (launch_.observe || runnable_.find_stray_conflict(access, cell, launch_.parameters, launch_.range) == nullptr))
      return;
    launcher_.warnings_.add(fmt::format(
        "in kernel {}, an index of {} leaves its axis and lands on an element that the same loop may use elsewhere, so "
        "the result cannot be trusted; debug=True shows the index.\n{}",
        task_.signature.name, task_.buffer_of(access).name,
        task_.signature.positions[access.instruction->position].to_string()));
  }

  void report_out_of_range(const Access& access, const std::array<int32_t, compiler::kMaxAxes>& element) {
    if (!reported_.insert(access.number).second) return;
    std::array<int64_t, compiler::kMaxAxes> wide{};
    std::ranges::copy(element, wide.begin());
    const std::string fault = launch_.fields[access.place().buffer]->describe_bad_index(wide);
    const std::string where = task_.signature.positions[access.instruction->position].to_string();
    if (launcher_.options_.checks_indices())
      fail<OutOfRange>("in kernel {}, {}\n{}", task_.signature.name, fault, where);
    launcher_.warnings_.add(
        where,
        fmt::format("in kernel {}, {}. Such a load gives zero and such a store is dropped; debug=True makes it an "
                    "error.\n{}",
                    task_.signature.name, fault, where));
  }

  int choose_workers(double work) const {
    const Options& options = launcher_.options_;
    const bool order_shows = runnable_.has(Sharing::Scatter) || runnable_.has(Sharing::Contended);
    if (options.interpret || options.debug || task_.task.ordered || launch_.strays || runnable_.has_strayed ||
        ((options.deterministic || launch_.deterministic) && order_shows) || !launch_.watched.empty()) {
      return 1;
    }
    const double most =
        std::min<double>(options.threads != 0 ? options.threads : threads_here(), static_cast<double>(chunks_));
    return static_cast<int>(std::clamp(work / options.work_per_thread, 1.0, most));
  }

  void bind_arrays() {
    std::vector<std::byte*>& arrays = launcher_.arrays_;
    arrays.resize(launch_.fields.size() * kPlanes);
    launcher_.unwatched_.resize(launch_.fields.size());
    for (size_t buffer = 0; buffer < launch_.fields.size(); ++buffer) {
      std::byte** planes = &arrays[buffer * kPlanes];
      if (Field* field = launch_.fields[buffer]) {
        for (int plane = 0; plane < kPlanes; ++plane) planes[plane] = field->data(static_cast<Plane>(plane));
      } else {
        planes[0] = reinterpret_cast<std::byte*>(&launch_.locals[buffer]);
        if (launch_.local_gradients == nullptr) continue;
        std::fill(planes + 1, planes + kPlanes, reinterpret_cast<std::byte*>(&launch_.local_gradients[buffer]));
      }
    }
  }

  // Threads add into copies of their own where those are small beside the work, and otherwise atomically.
  Concurrency plan_sharing() {
    ThreadCopies& copies = launcher_.copies_;
    copies.drop();
    if (workers_ == 1) return Concurrency::Exclusive;
    if (runnable_.has(Sharing::Contended)) return Concurrency::Shared;
    if (!runnable_.has(Sharing::Scatter)) return Concurrency::Exclusive;
    copies.choose(runnable_, runnable_.find_boxes(launch_.parameters, launch_.range), launch_.fields);
    if (copies.elements() * (workers_ - 1) <=
        launch_.range.iterations() * std::max(kMergesPerAtomic * task_.cost.writes, task_.cost.operations)) {
      return Concurrency::Exclusive;
    }
    copies.drop();
    return Concurrency::Shared;
  }

  void prepare(int number) {
    Context& context = launcher_.workers_[number].context;
    context.arrays = launcher_.arrays_.data();
    context.sinks = launcher_.copies_.sinks_for(number, launcher_.arrays_);
    context.watched = launch_.watched.empty() ? launcher_.unwatched_.data() : launch_.watched.data();
    context.parameters = launch_.parameters.data();
    for (int axis = 0; axis < launch_.range.rank; ++axis) {
      context.begin[axis] = launch_.range.axes[axis].begin;
      context.extent[axis] = launch_.range.axes[axis].end - context.begin[axis];
    }
    if (launch_.kept != nullptr) {
      const std::span<std::byte> room = (*launch_.kept)[number].room();
      context.kept_next = room.data();
      context.kept_end = room.data() + room.size();
    }
    context.kept_groups = launch_.kept_groups;
    context.monitor = this;
    context.worker = number;
  }

  void run_chunk(const compiler::Executable& executable, int64_t chunk, int worker, PartialSum* sums) {
    if (failed_.load(std::memory_order_relaxed)) return;
    Context& context = launcher_.workers_[worker].context;
    context.sums = sums;
    executable.run(context, chunk * groups_per_chunk_, std::min(groups_, (chunk + 1) * groups_per_chunk_));
    if (worker != 0) return;
    launcher_.work_since_poll_ += work_per_chunk_;
    if (launcher_.work_since_poll_ > kWorkPerPoll) poll_user();
  }

  void run_alone(const compiler::Executable& executable) {
    for (int64_t step = 0; step < chunks_; ++step) {
      launcher_.sums_.assign(task_.reductions.size(), {});
      run_chunk(executable, runs_backwards() ? chunks_ - 1 - step : step, 0, launcher_.sums_.data());
      add_sums();
    }
  }

  void run_together(const compiler::Executable& executable) {
    const size_t reductions = task_.reductions.size();
    launcher_.sums_.assign(chunks_ * reductions, {});
    parallel_for(
        chunks_, workers_,
        [&](int64_t chunk, int worker) {
          run_chunk(executable, chunk, worker, launcher_.sums_.data() + chunk * reductions);
        },
        [&] { poll_user(); });
    add_sums();
    launcher_.copies_.merge(workers_, /*anywhere=*/strayed_);
  }

  void add_sums() const {
    size_t next = 0;
    for (const PartialSum& partial : launcher_.sums_) {
      if (next == task_.reductions.size()) next = 0;
      const Access& access = task_.accesses.all()[task_.reductions[next++]];
      if (partial.cell < 0) continue;
      const compiler::Buffer& buffer = task_.buffer_of(access);
      const int64_t element = access.place().component * buffer.layout.plane() + partial.cell;
      std::byte* target = launcher_.arrays_[access.place().array()] + element * size_of(buffer.type);
      with_element_type(buffer.type, [&]<class T>(T value) {
        std::memcpy(&value, &partial.sum.bits, sizeof(T));
        *reinterpret_cast<T*>(target) += value;
      });
    }
  }

  Launcher& launcher_;
  Runnable& runnable_;
  const compiler::AnalysedTask& task_;
  const Launch& launch_;
  int64_t groups_;
  int64_t groups_per_chunk_ = 1;
  int64_t chunks_ = 1;
  double work_per_chunk_ = 0;
  int workers_ = 1;

  std::mutex mutex_;
  std::multimap<int64_t, std::string> printed_;  // By iteration.
  std::set<int> reported_;
  bool strayed_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::exception_ptr exhausted_;
};

void Launcher::run(Runnable& runnable, const Launch& launch) {
  if (const int64_t groups = runnable.count_groups(launch.range)) Run(*this, runnable, launch, groups).execute();
}

}  // namespace pullback::runtime
