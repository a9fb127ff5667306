#include "runtime/launch/cpu/cpu_device.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <set>

#include "core/memory.h"
#include "core/parallel.h"
#include "core/rounding.h"
#include "core/scope_exit.h"
#include "runtime/launch/cpu/cell_list.h"
#include "runtime/launch/cpu/spills.h"
#include "runtime/launch/cpu/thread_copies.h"
#include "runtime/launch/faults.h"
#include "runtime/launch/stacks.h"
#include "runtime/storage/arena.h"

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

// A reduction's lanes take this many terms in their own type, and then go into a double.
constexpr int64_t kGroupsPerPartialSum = 1024;

// In the units of `Cost` times groups.
constexpr double kWorkPerPoll = 2e6;

// Merging this many elements of a copy costs about as much as one atomic addition.
constexpr double kMergesPerAtomic = 16;

constexpr size_t kFirstStackBytes = 4096;
// How much a task may write of values that are lost anyway, before that memory is given back.
constexpr size_t kLostBytes = size_t{2} << 20;

// A `total` of floats is a double, whatever their `type`. One of integers is right in its low bits.
void add(PartialSum& total, const PartialSum& part, Type type) {
  if (part.cell < 0) return;
  total.cell = part.cell;
  if (!is_float(type)) {
    total.sum.bits += part.sum.bits;
    return;
  }
  const double term = type == Type::F32 ? std::bit_cast<float>(static_cast<uint32_t>(part.sum.bits))
                                        : std::bit_cast<double>(part.sum.bits);
  total.sum.bits = std::bit_cast<uint64_t>(std::bit_cast<double>(total.sum.bits) + term);
}

// A run's `KeptValues::handle` is its table, which has the address of each group's values.
struct KeptArenas final : KeptStore {
  size_t bytes() const override {
    size_t total = tables.used();
    for (const Arena& arena : by_worker) total += arena.used();
    return total;
  }
  void clear() override {
    tables.rewind();
    for (Arena& arena : by_worker) arena.rewind();
  }

  std::vector<Arena> by_worker;
  Arena tables;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(const Options& options, Warnings& warnings)
      : options_(options),
        warnings_(warnings),
        backend_(options.interpret ? compiler::make_interpreter()
                                   : compiler::make_llvm_backend(options.lanes, options.piece_size, options.cache)) {}

  std::string name() const override { return "CPU"; }
  const std::shared_ptr<MemorySpace>& space() const override { return host_space(); }
  const std::shared_ptr<compiler::Backend>& backend() const override { return backend_; }
  std::unique_ptr<KeptStore> make_kept_store() override { return std::make_unique<KeptArenas>(); }
  int64_t most_threads() const override { return options_.threads != 0 ? options_.threads : threads_here(); }
  StackAccount* charge_stacks_to(StackAccount* account) noexcept override {
    free_large_stacks();
    return std::exchange(account_, account);
  }
  bool repeats_order(Runnable& runnable, const Range& range) const override {
    const double work = std::max(runnable.cost().operations, 1.0) * static_cast<double>(runnable.count_groups(range));
    return options_.interpret || options_.deterministic || most_threads() == 1 || work < 2 * options_.work_per_thread;
  }
  void run(Runnable& runnable, const Launch& launch) override;

 private:
  class Run;

  struct alignas(64) Worker {
    Context context{};
    Memory stack;
    Memory lost;  // Takes the kept values that there is no room for.
    std::vector<PartialSum> sums;
    Spills spills;
    std::mutex running;  // Held during a chunk that has company.
  };

  bool limits_stacks() const { return account_ != nullptr && account_->is_limited(); }
  void free_large_stacks() noexcept;
  void grow_stack(Worker& worker, size_t used, size_t needed, const compiler::AnalysedTask& task);

  const Options& options_;
  Warnings& warnings_;
  std::shared_ptr<compiler::Backend> backend_;
  StackAccount* account_ = nullptr;
  size_t large_stack_bytes_ = 0;
  std::deque<Worker> workers_;
  std::vector<std::byte*> arrays_;
  std::vector<uint8_t> watched_;  // By buffer.
  std::vector<PartialSum> sums_;  // By chunk and reduction, with floats as `F64`.
  ThreadCopies copies_;
  double work_since_poll_ = 0;
};

// One run of one task.
class CpuDevice::Run final : public compiler::Monitor {
 public:
  Run(CpuDevice& device, Runnable& runnable, const Launch& launch, int64_t groups)
      : device_(device), runnable_(runnable), task_(runnable.analysed()), launch_(launch), groups_(groups) {}

  void execute() {
    const double cost = std::max(runnable_.cost().operations, 1.0);
    const double chunk_work = std::min(kWorkPerChunk, device_.options_.work_per_thread);
    groups_per_chunk_ = std::max(static_cast<int64_t>(std::ceil(chunk_work / cost)), divide_up(groups_, kMaxChunks));
    if (runs_backwards()) groups_per_chunk_ = 1;
    chunks_ = divide_up(groups_, groups_per_chunk_);
    work_per_chunk_ = cost * static_cast<double>(std::min(groups_, groups_per_chunk_));
    workers_ = choose_workers(cost * static_cast<double>(groups_));

    bind_arrays();
    if (!runnable_.piles().empty()) boxes_ = runnable_.find_boxes(launch_.parameters, launch_.range);
    const auto& executable = static_cast<const compiler::HostExecutable&>(
        runnable_.executable(launch_.parameters, launch_.range, !launch_.watches.empty(), {plan_sharing()}));
    if (std::ssize(device_.workers_) < workers_) device_.workers_.resize(workers_);
    if (task_.task.slot_size != 0 && !task_.task.is_reverse) {
      auto& store = static_cast<KeptArenas&>(*launch_.keep_in);
      launch_.kept->handle = static_cast<void*>(store.tables.allocate<std::byte*>(groups_));
      arenas_ = &store.by_worker;
      if (std::ssize(*arenas_) < workers_) arenas_->resize(workers_);
    }
    for (Watch& watch : launch_.watches)
      watch.saved = std::make_shared<CellList>(*launch_.fields[watch.buffer], watch.boxes);
    for (const Watch& watch : launch_.watches) device_.watched_[watch.buffer] = 1;
    for (int worker = 0; worker < workers_; ++worker) prepare(worker);
    device_.sums_.assign((runs_backwards() ? 1 : chunks_) * task_.reductions.size(), {});
    if (launch_.started != nullptr) *launch_.started = true;
    if (workers_ == 1) {
      run_alone(executable);
    } else {
      run_together(executable);
    }
    add_sums();
    if (!runnable_.piles().empty()) give_back_spills();
    for (int worker = 0; arenas_ != nullptr && worker < workers_; ++worker) {
      Arena& arena = (*arenas_)[worker];
      const Memory lost = std::exchange(device_.workers_[worker].lost, {});
      if (lost.size() == 0) arena.take(device_.workers_[worker].context.kept_next - arena.room().data());
    }
    print_in_order();
    if (failure_) std::rethrow_exception(failure_);
    judge_strays();
    if (exhausted_) std::rethrow_exception(exhausted_);
  }

  uint32_t admit(Context& context, int number, const int32_t* indices, int lanes, uint32_t active) noexcept override {
    const Access& access = task_.accesses.all()[number];
    uint32_t admitted = 0;
    // Its addition is no atomic one, and it may land on another iteration's element.
    if (workers_ > 1 && access.indices.size() > 1 && access.instruction->op == compiler::Op::Atomic &&
        task_.sharing[number] == Sharing::Owned) {
      go_on_alone(context.worker);
    }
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

  void spill(Context& context, int number, const int32_t* indices, int lanes, uint32_t active) noexcept override {
    Spills& spills = device_.workers_[context.worker].spills;
    context.terms_to_spill = spills.draw();
    const compiler::Pile& pile = runnable_.piles().at(number);
    if (!pile.observers.empty() && runnable_.is_observed(pile, boxes_)) return;
    try {
      for (const Access* addition : pile.additions) {
        for (int lane = 0; lane < lanes; ++lane) {
          if ((active >> lane & 1) != 0)
            spill_lane(context, *addition, task_.accesses.all()[number], indices + lane, lanes);
        }
      }
    } catch (const std::bad_alloc&) {
      guarded([] { throw; });
    }
  }

  bool grow_stack(Context& context, size_t used, size_t needed) noexcept override {
    return guarded([&] { device_.grow_stack(device_.workers_[context.worker], used, needed, task_); });
  }

  bool grow_kept(Context& context, size_t used, size_t needed) noexcept override {
    return guarded([&] {
      Memory& lost = device_.workers_[context.worker].lost;
      Arena& arena = (*arenas_)[context.worker];
      if (lost.size() != 0) return lose_kept(context, needed);
      const size_t taken = context.kept_next - arena.room().data();
      arena.take(taken);
      kept_bytes_ += taken;
      try {
        require_kept_fit(kept_bytes_ + needed, launch_.keep_limit, task_);
        arena.reserve(2 * needed);
        std::copy_n(context.kept_next, used, arena.room().data());
      } catch (const OutOfMemory&) {
        // What was kept is lost either way. Writing over it lets the task finish, so that its fields are whole.
        arena.rewind();
        context.kept_next = context.kept_end = arena.room().data();
        exhausted_ = std::current_exception();
        if (arena.room().size() < needed) return lose_kept(context, needed);
      }
      context.kept_next = arena.room().data();
      context.kept_end = context.kept_next + arena.room().size();
    });
  }

  void report(int number, const Scalar* values, int64_t iteration) noexcept override {
    if (failed_ || (launch_.muted && !task_.signature.messages[number].fatal)) return;
    guarded([&] {
      if (number == task_.signature.fault_message)
        return report_token(device_.warnings_, runnable_, *values, launch_.parameters);
      printed_.emplace(iteration, fill_message(task_.signature, number, values));
      if (workers_ == 1 && runnable_.tiling().lanes == 1) print_in_order();
    });
  }

  bool poll(Context& context) noexcept override {
    if (context.worker == 0) poll_user();
    return !failed_;
  }

 private:
  // Only the pages that are written take memory, and they are given back at the next call.
  void lose_kept(Context& context, size_t needed) const {
    Memory& lost = device_.workers_[context.worker].lost = Memory(needed + kLostBytes, Memory::Use::Sparse);
    context.kept_next = lost.data();
    context.kept_end = lost.data() + lost.size();
  }

  void poll_user() {
    device_.work_since_poll_ = 0;
    if (device_.options_.poll && !failed_) guarded(device_.options_.poll);
  }

  void print_in_order() {
    if (printed_.empty()) return;
    std::string all;
    for (const auto& [iteration, text] : std::exchange(printed_, {})) all += text;
    show_printed(device_.options_, all);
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

  bool admit_lane(const Access& access, const std::array<int32_t, compiler::kMaxAxes>& element) {
    const Field& field = *launch_.fields[access.place().buffer];
    const std::optional<int64_t> cell = field.layout().cell(element);
    const bool stray = !field.layout().within_axes(element);
    const bool is_refused = !cell || (stray && task_.signature.index_checks == compiler::IndexChecks::Axes);
    if (stray && reported_.emplace(access.number, is_refused).second)
      report_bad_index(device_.warnings_, task_, access, field.buffer(), element);
    if (is_refused) return false;
    if (stray) note_stray(access, *cell);
    if (!access.writes() || access.place().plane != Plane::Primal) return true;
    for (const Watch& watch : launch_.watches) {
      if (watch.buffer == access.place().buffer) static_cast<CellList&>(*watch.saved).save(*cell);
    }
    return true;
  }

  // `indices` are those of `last`, and lie `step` apart.
  void spill_lane(Context& context, const Access& addition, const Access& last, const int32_t* indices, int step) {
    int64_t element = 0;
    if (const Field* field = launch_.fields[addition.place().buffer]) {
      std::array<int32_t, compiler::kMaxAxes> own{};
      for (size_t axis = 0; axis < last.indices.size(); ++axis)
        own[axis] =
            static_cast<int32_t>(indices[axis * step] + addition.indices[axis].constant - last.indices[axis].constant);
      if (!field->layout().within_axes(own)) return;
      element = addition.place().component * field->layout().plane() + *field->layout().cell(own);
    }
    const auto in = [&](std::byte* const* arrays) -> float& {
      return reinterpret_cast<float*>(arrays[addition.place().array()])[element];
    };
    const bool is_in_copy = task_.sharing[addition.number] == Sharing::Scatter;
    device_.workers_[context.worker].spills.take(in(is_in_copy ? context.sinks : context.arrays), in(context.arrays));
  }

  // Waits until each other thread has finished its chunk or waits here too, and holds them up for the rest of this one.
  void go_on_alone(int worker) {
    if (alone_ == worker) return;
    device_.workers_[worker].running.unlock();
    for (int each = 0; each < workers_; ++each) device_.workers_[each].running.lock();
    alone_ = worker;
  }

  void end_chunk(int worker) {
    if (alone_ != worker) return device_.workers_[worker].running.unlock();
    alone_ = -1;
    for (int each = workers_; each-- > 0;) device_.workers_[each].running.unlock();
  }

  void note_stray(const Access& access, int64_t cell) {
    strayed_ = runnable_.has_strayed = true;
    if (task_.task.is_reverse) return;
    Field& field = *launch_.fields[access.place().buffer];
    const bool wants_old = launch_.listener != nullptr;
    strays_.push_back(
        {&access, cell, wants_old ? field.find(access.place().plane)->read(cell, access.place().component) : Scalar{}});
  }

  // The code was built on accesses that differ along some axis never meeting.
  void judge_strays() {
    if (strays_.empty()) return;
    if (launch_.listener != nullptr) return (**launch_.listener)(launch_.ticket, strays_);
    for (const Stray& stray : strays_) {
      require_harmless(runnable_, stray, launch_.fields[stray.access->place().buffer]->buffer(), launch_.parameters,
                       launch_.range);
    }
  }

  int choose_workers(double work) const {
    const Options& options = device_.options_;
    const bool order_shows = runnable_.has(Sharing::Scatter) || runnable_.has(Sharing::Contended);
    if (options.interpret || task_.task.ordered || launch_.strays || runnable_.has_strayed ||
        ((options.deterministic || launch_.deterministic) && order_shows) || !launch_.watches.empty()) {
      return 1;
    }
    auto most = static_cast<double>(std::min(device_.most_threads(), chunks_));
    if (device_.limits_stacks() && runnable_.pushes().any()) {
      const double bytes = most_stack_bytes(runnable_, launch_.parameters, launch_.range);
      const double stacks = static_cast<double>(device_.account_->room()) / bytes;
      if (bytes > StackAccount::kFreeBytes && stacks >= 1) most = std::min(most, stacks);
    }
    return static_cast<int>(std::clamp(work / options.work_per_thread, 1.0, most));
  }

  void bind_arrays() {
    std::vector<std::byte*>& arrays = device_.arrays_;
    arrays.resize(launch_.fields.size() * kPlanes);
    device_.watched_.assign(launch_.fields.size(), 0);
    for (size_t buffer = 0; buffer < launch_.fields.size(); ++buffer) {
      std::byte** planes = &arrays[buffer * kPlanes];
      if (Field* field = launch_.fields[buffer]) {
        for (int plane = 0; plane < kPlanes; ++plane) {
          const Field* array = field->find(static_cast<Plane>(plane));
          planes[plane] = array != nullptr ? array->data() : nullptr;
        }
      } else {
        planes[0] = launch_.locals + buffer * sizeof(Scalar);
        if (launch_.local_derivatives == nullptr) continue;
        std::fill(planes + 1, planes + kPlanes, launch_.local_derivatives + buffer * sizeof(Scalar));
      }
    }
  }

  // Threads add into copies of their own where those are small beside the work, and otherwise atomically.
  Concurrency plan_sharing() {
    ThreadCopies& copies = device_.copies_;
    copies.drop();
    if (workers_ == 1) return Concurrency::Exclusive;
    if (runnable_.has(Sharing::Contended)) return Concurrency::Shared;
    if (!runnable_.has(Sharing::Scatter)) return Concurrency::Exclusive;
    copies.choose(runnable_, runnable_.find_boxes(launch_.parameters, launch_.range), launch_.fields);
    if (copies.elements() * (workers_ - 1) <=
        launch_.range.iterations() *
            std::max(kMergesPerAtomic * runnable_.cost().writes, runnable_.cost().operations)) {
      return Concurrency::Exclusive;
    }
    copies.drop();
    return Concurrency::Shared;
  }

  void prepare(int number) {
    Context& context = device_.workers_[number].context;
    context.arrays = device_.arrays_.data();
    context.sinks = device_.copies_.sinks_for(number, device_.arrays_);
    context.watched = device_.watched_.data();
    context.parameters = launch_.parameters.data();
    for (int axis = 0; axis < launch_.range.rank; ++axis) {
      context.begin[axis] = launch_.range.axes[axis].begin;
      context.extent[axis] = launch_.range.axes[axis].end - context.begin[axis];
    }
    if (arenas_ != nullptr) {
      const std::span<std::byte> room = (*arenas_)[number].room();
      context.kept_next = room.data();
      context.kept_end = room.data() + room.size();
    }
    if (launch_.kept != nullptr) context.kept_groups = static_cast<std::byte**>(launch_.kept->handle);
    context.monitor = this;
    context.worker = number;
    device_.workers_[number].sums.resize(task_.reductions.size());
    context.sums = device_.workers_[number].sums.data();
  }

  void run_chunk(const compiler::HostExecutable& executable, int64_t chunk, int worker) {
    Worker& own = device_.workers_[worker];
    if (!runnable_.piles().empty()) {
      // The first part spares a small run.
      own.spills.seed(chunk);
      own.context.terms_to_spill = static_cast<int32_t>(compiler::Pile::kTermsPerSpill / chunks_) + own.spills.draw();
    }
    const int64_t end = std::min(groups_, (chunk + 1) * groups_per_chunk_);
    const int64_t step = own.sums.empty() ? groups_per_chunk_ : kGroupsPerPartialSum;
    if (workers_ > 1) own.running.lock();
    for (int64_t first = chunk * groups_per_chunk_; first < end && !failed_.load(std::memory_order_relaxed);
         first += step) {
      std::ranges::fill(own.sums, PartialSum{});
      executable.run(own.context, first, std::min(end, first + step));
      for (size_t i = 0; i < own.sums.size(); ++i)
        add(sums_of(chunk)[i], own.sums[i], working_type(task_.type_of(reduction(i))));
    }
    if (workers_ > 1) end_chunk(worker);
    if (worker != 0) return;
    device_.work_since_poll_ += work_per_chunk_;
    if (device_.work_since_poll_ > kWorkPerPoll) poll_user();
  }

  void run_alone(const compiler::HostExecutable& executable) {
    for (int64_t step = 0; step < chunks_ && !failed_; ++step)
      run_chunk(executable, runs_backwards() ? chunks_ - 1 - step : step, 0);
  }

  void run_together(const compiler::HostExecutable& executable) {
    parallel_for(
        chunks_, workers_, [&](int64_t chunk, int worker) { run_chunk(executable, chunk, worker); },
        [&] { poll_user(); });
    device_.copies_.merge(workers_, /*anywhere=*/strayed_);
  }

  const Access& reduction(size_t number) const { return task_.accesses.all()[task_.reductions[number]]; }

  // Where a chunk leaves its sums. Those of a run backwards may be as many as its iterations, so they share a place.
  PartialSum* sums_of(int64_t chunk) const {
    return device_.sums_.data() + (runs_backwards() ? 0 : chunk) * task_.reductions.size();
  }

  void add_sums() const {
    for (size_t i = 0; i < task_.reductions.size(); ++i) {
      const Access& access = reduction(i);
      const Type type = task_.type_of(access);
      PartialSum total = device_.sums_[i];
      for (size_t next = i + task_.reductions.size(); next < device_.sums_.size(); next += task_.reductions.size())
        add(total, device_.sums_[next], is_float(type) ? Type::F64 : type);
      if (total.cell < 0) continue;
      const Field* field = launch_.fields[access.place().buffer];
      const int64_t element = field != nullptr ? access.place().component * field->layout().plane() + total.cell : 0;
      std::byte* target = device_.arrays_[access.place().array()] + element * size_of(type);
      const Scalar old = Scalar::read(type, target);
      const Scalar sum = is_float(type) ? Scalar::of_float(type, old.as_double(type) + total.sum.as_double(Type::F64))
                                        : Scalar{old.bits + total.sum.bits};
      sum.write(type, target);
    }
  }

  void give_back_spills() const {
    Spills& all = device_.workers_[0].spills;
    for (int worker = 1; worker < workers_; ++worker) all.absorb(device_.workers_[worker].spills);
    all.give_back();
  }

  CpuDevice& device_;
  Runnable& runnable_;
  const compiler::AnalysedTask& task_;
  const Launch& launch_;
  int64_t groups_;
  int64_t groups_per_chunk_ = 1;
  int64_t chunks_ = 1;
  double work_per_chunk_ = 0;
  int workers_ = 1;
  std::vector<Arena>* arenas_ = nullptr;  // For what it keeps.
  size_t kept_bytes_ = 0;                 // In the blocks that it has filled.

  std::span<const Box> boxes_;   // If it has piles.
  std::atomic<int> alone_ = -1;  // The worker that holds up the others.

  std::mutex mutex_;
  std::multimap<int64_t, std::string> printed_;  // By iteration.
  std::set<std::pair<int, bool>> reported_;      // Accesses, with whether they were refused.
  bool strayed_ = false;
  std::vector<Stray> strays_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::exception_ptr exhausted_;
};

void CpuDevice::free_large_stacks() noexcept {
  if (std::exchange(large_stack_bytes_, 0) == 0) return;
  for (Worker& worker : workers_) {
    if (worker.stack.size() <= StackAccount::kFreeBytes) continue;
    worker.stack = {};
    worker.context.stack = worker.context.stack_end = nullptr;
  }
}

void CpuDevice::grow_stack(Worker& worker, size_t used, size_t needed, const compiler::AnalysedTask& task) {
  const auto charged = [](size_t bytes) { return bytes > StackAccount::kFreeBytes ? bytes : 0; };
  size_t size = std::max(std::bit_ceil(needed), kFirstStackBytes);
  if (account_ != nullptr && charged(size) != 0) {
    size = std::min(size, account_->room() - std::min(account_->room(), large_stack_bytes_));
    if (size < needed) account_->refuse(task);
  }
  Memory larger(size);
  if (account_ != nullptr && charged(size) != 0) account_->charge(large_stack_bytes_ + size, task);
  std::copy_n(worker.stack.data(), used, larger.data());
  large_stack_bytes_ += charged(size) - charged(worker.stack.size());
  worker.stack = std::move(larger);
  worker.context.stack = worker.stack.data();
  worker.context.stack_end = worker.stack.data() + size;
}

void CpuDevice::run(Runnable& runnable, const Launch& launch) {
  // Under a limit, the tape may want their room before the next launch.
  const ScopeExit finish([&] {
    if (large_stack_bytes_ != 0 && (account_ == nullptr || limits_stacks())) free_large_stacks();
  });
  if (const int64_t groups = runnable.count_groups(launch.range)) Run(*this, runnable, launch, groups).execute();
}

}  // namespace

std::unique_ptr<Device> make_cpu_device(const Options& options, Warnings& warnings) {
  return std::make_unique<CpuDevice>(options, warnings);
}

}  // namespace pullback::runtime
