#include "runtime/launch/gpu/gpu_device.h"

#include <algorithm>

#include "core/scope_exit.h"
#include "pullback/error.h"
#include "runtime/launch/gpu/self_check.h"
#include "runtime/launch/gpu/task_run.h"

namespace pullback::runtime::gpu {
namespace {

using compiler::Concurrency;
using compiler::kPlanes;
using compiler::gpu::kStores;
using Contents = MemorySpace::Contents;

constexpr std::array kKeptStores = {Store::Kept, Store::KeptPool, Store::KeptMoves};

// Taken at the start, so that a usual launch never allocates, and so can always run.
constexpr size_t kFirstReductions = 8;
constexpr size_t kFirstStrayBytes = size_t{64} << 10;

// Pools are sized by a guess, and the host waits to see how good that is once they add up to this.
constexpr size_t kMaxGuessedBytes = size_t{32} << 20;

// What a run's `KeptValues::handle` points to.
struct KeptRun {
  std::array<std::shared_ptr<Room>, kKeptStores.size()> rooms;
};

struct KeptRooms final : KeptStore {
  size_t bytes() const override { return *total; }
  void clear() override {
    runs.clear();
    total = std::make_shared<size_t>();
  }

  std::deque<KeptRun> runs;
  std::shared_ptr<size_t> total = std::make_shared<size_t>();
};

struct Notes {
  Traits traits;
  uint64_t site;
};

class GpuDevice final : public Device {
 public:
  GpuDevice(const device::Context& context, const Options& options, Warnings& warnings)
      : context_(context),
        options_(options),
        warnings_(warnings),
        gpu_(std::make_shared<GpuSpace>(context, options, warnings)),
        space_(gpu_),
        backend_(gpu_->kernels) {
    share(Store::Partials, kFirstReductions * kMaxBlocks * sizeof(uint64_t));
    share(Store::SumKeys, kFirstReductions * sizeof(uint64_t));
    share(Store::Strays, kFirstStrayBytes);
  }
  GpuDevice(const GpuDevice&) = delete;
  GpuDevice& operator=(const GpuDevice&) = delete;
  ~GpuDevice() override { gpu_->queue.close(); }

  std::string name() const override { return context_.name; }
  const std::shared_ptr<MemorySpace>& space() const override { return space_; }
  const std::shared_ptr<compiler::Backend>& backend() const override { return backend_; }
  std::unique_ptr<KeptStore> make_kept_store() override { return std::make_unique<KeptRooms>(); }
  bool repeats_order(Runnable& /*runnable*/, const Range& /*range*/) const override { return options_.deterministic; }
  int64_t most_threads() const override { return kMaxBlocks * compiler::gpu::kBlockThreads; }
  StackAccount* charge_stacks_to(StackAccount* account) noexcept override {
    free_large_stacks();
    return std::exchange(gpu_->stack_account, account);
  }
  void wait() override {
    gpu_->queue.wait();
    gpu_->queue.check_for_reverses();
  }
  void finish() override {
    if (!device::Context::is_forked()) wait();
  }
  void catch_up() override { gpu_->queue.catch_up(); }
  int64_t failures() const override { return gpu_->queue.failures(); }
  void follow_stream(std::optional<uintptr_t> stream) override { gpu_->queue.followed_stream = stream; }
  compiler::gpu::Compiler& compiler() const { return gpu_->kernels->compiler(); }

  void run(Runnable& runnable, const Launch& launch) override {
    gpu_->queue.check();
    if (runnable.count_groups(launch.range) == 0) return;
    if (!runnable.notes) runnable.notes = std::make_shared<Notes>(Notes{Traits(runnable), ++sites_});
    auto& [traits, site] = *static_cast<Notes*>(runnable.notes.get());
    if (runnable.analysed().task.slot_size != 0 && !runnable.analysed().task.is_reverse)
      launch.kept->handle = &static_cast<KeptRooms*>(launch.keep_in)->runs.emplace_back();
    const bool deterministic = options_.deterministic || launch.deterministic;
    const bool has_stacks = runnable.pushes().any();
    const bool limits_stacks = has_stacks && gpu_->stack_account != nullptr && gpu_->stack_account->is_limited();
    const size_t stack_room = limits_stacks ? gpu_->stack_room() : SIZE_MAX;
    const ScopeExit finish([&] {
      if (has_stacks && (gpu_->stack_account == nullptr || limits_stacks)) free_large_stacks();
    });
    Needs needs(runnable, traits, launch, deterministic, stack_room);
    const auto& task = static_cast<const LoadedTask&>(
        runnable.executable(launch.parameters, launch.range, !launch.watches.empty(), needs.variant));

    const auto run = std::make_shared<TaskRun>(*gpu_, warnings_, runnable, traits, launch);
    run->may_outgrow = needs.may_outgrow;
    const bool lists_strays = task.may_stray && (launch.listener != nullptr || task.strays_may_conflict);
    try {
      give_rooms(*run, runnable.analysed(), task, needs, launch, lists_strays);
    } catch (const OutOfMemory&) {
      if (!traits.forget_pools()) throw;
      needs = Needs(runnable, traits, launch, deterministic, stack_room);
      give_rooms(*run, runnable.analysed(), task, needs, launch, lists_strays);
    }
    const std::vector<std::byte*> arrays = bind_arrays(*run, runnable, launch);
    watch(*run, needs, launch);

    Command command{.calls = make_calls(*run, runnable.analysed(), task, needs, launch, arrays, site),
                    .kind = runnable.analysed().task.is_reverse ? Command::Kind::ReverseTask : Command::Kind::Task,
                    .may_pause = lists_strays || needs.variant.undoable,
                    .may_fail = traits.asserts || task.checks_indices,
                    .is_long = needs.is_long,
                    .touches_borrowed = run->touches_borrowed,
                    .printed_bytes = needs.printed_bytes};
    if (command.may_pause || command.may_fail || traits.printed.any() || traits.has_variable_slots)
      command.reporter = run;
    guessed_bytes_ += needs.bytes[static_cast<size_t>(Store::KeptPool)];
    const bool waits = options_.debug || !run->staged.empty() ||
                       ((launch.prompt || limits_stacks) && command.may_pause) || guessed_bytes_ >= kMaxGuessedBytes;
    // Making all that may have waited, and found an error.
    gpu_->queue.check();
    if (launch.started != nullptr) *launch.started = true;
    gpu_->queue.push(std::move(command));
    if (waits) {
      const ScopeExit forget([&] { run->staged.clear(); });
      guessed_bytes_ = 0;
      run->unstage();
      launch.prompt ? wait() : gpu_->queue.wait();
      if (launch.prompt) run->fit_pool(2);
      if (const Room* pool = run->rooms[static_cast<size_t>(Store::KeptPool)].get()) launch.kept->room = pool->size;
    }
    gpu_->queue.check();
  }

 private:
  static KeptRun* kept_run(const Launch& launch) {
    return launch.kept != nullptr ? static_cast<KeptRun*>(launch.kept->handle) : nullptr;
  }

  // The launches that are still under way keep theirs.
  void free_large_stacks() noexcept {
    for (const Store store : {Store::Stack, Store::StackPool})
      gpu_->queue.trim_scratch(store, StackAccount::kFreeBytes);
  }

  // The start of a block that all launches take turns with. Tables must be zeros between them.
  std::shared_ptr<Room> share(Store store, size_t bytes) {
    Block& block = shared_[static_cast<size_t>(store)];
    const bool is_table = store == Store::Sums || store == Store::SumKeys;
    if (block.size < bytes) block = gpu_->allocate(bytes, is_table ? Contents::Zeros : Contents::Unset);
    return std::make_shared<Room>(Room{block, bytes});
  }

  void give_rooms(TaskRun& run, const compiler::AnalysedTask& analysed, const LoadedTask& task, const Needs& needs,
                  const Launch& launch, bool lists_strays) {
    const auto room = [&](Store store) -> std::shared_ptr<Room>& { return run.rooms[static_cast<size_t>(store)]; };
    const auto bytes = [&](Store store) { return needs.bytes[static_cast<size_t>(store)]; };
    const auto own = [&](Store store) {
      if (bytes(store) != 0) room(store) = std::make_shared<Room>(gpu_->make_room(store, bytes(store)));
    };
    if (const size_t count = analysed.reductions.size(); count != 0) {
      room(Store::Partials) = share(Store::Partials, count * needs.blocks * sizeof(uint64_t));
      room(Store::SumKeys) = share(Store::SumKeys, count * sizeof(uint64_t));
    }
    if (task.puts_off) room(Store::Sums) = share(Store::Sums, bytes(Store::Sums));
    if (lists_strays) {
      try {
        room(Store::Strays) = share(Store::Strays, bytes(Store::Strays));
      } catch (const OutOfMemory&) {
        room(Store::Strays) = share(Store::Strays, kFirstStrayBytes);
      }
    }
    if (needs.printed_bytes != 0) room(Store::Prints) = gpu_->queue.prints();
    run.stack_bytes = bytes(Store::Stack);
    run.measures_stack = bytes(Store::StackPool) > StackAccount::kFreeBytes;
    gpu_->charge_stacks(run.stack_bytes + bytes(Store::StackPool), analysed);
    for (const Store store : {Store::Terms, Store::Stack, Store::StackPool, Store::UndoLog}) own(store);
    if (bytes(Store::KeptPool) == 0 && !run.measures_stack) {
      own(Store::Cursors);
    } else {
      // The host reads these after later launches have run.
      const size_t size = bytes(Store::Cursors);
      room(Store::Cursors) = std::make_shared<Room>(Room{gpu_->allocate(size, Contents::Zeros), size});
    }
    if (room(Store::Stack)) room(Store::Stack)->size = needs.stack_slots;

    KeptRun* kept = kept_run(launch);
    if (kept == nullptr) return;
    if (!analysed.task.is_reverse) {
      require_kept_fit(bytes(Store::Kept), launch.keep_limit, analysed);
      for (const Store store : kKeptStores) own(store);
      if (room(Store::Kept)) room(Store::Kept)->size = needs.kept_slots;
      run.kept_bytes = static_cast<KeptRooms*>(launch.keep_in)->total;
      for (size_t i = 0; i < kKeptStores.size(); ++i) {
        kept->rooms[i] = room(kKeptStores[i]);
        *run.kept_bytes += bytes(kKeptStores[i]);
      }
    }
    for (size_t i = 0; i < kKeptStores.size(); ++i) room(kKeptStores[i]) = kept->rooms[i];
  }

  // By `Place::array`, for those that the task uses. It runs on copies of those that are on the host.
  std::vector<std::byte*> bind_arrays(TaskRun& run, const Runnable& runnable, const Launch& launch) {
    std::vector<std::byte*> arrays(launch.fields.size() * kPlanes);
    for (const auto& [buffer, plane, writes, scatters, example] : runnable.footprints()) {
      std::byte*& start = arrays[example->place.array()];
      if (launch.fields[buffer] == nullptr) {
        start = (plane == Plane::Primal ? launch.locals : launch.local_derivatives) + buffer * sizeof(Scalar);
        continue;
      }
      Field& array = *launch.fields[buffer]->find(plane);
      if (!array.space().is_host) {
        start = array.data();
        run.touches_borrowed = run.touches_borrowed || array.memory().is_borrowed;
        continue;
      }
      auto staged = std::ranges::find(run.staged, &array, &Staged::array);
      if (staged == run.staged.end()) {
        staged = run.staged.insert(staged, {&array, gpu_->allocate(array.bytes(), Contents::Unset)});
        gpu_->queue.upload(staged->copy.data(), array.data(), array.bytes());
      }
      staged->is_written = staged->is_written || writes;
      start = staged->copy.data();
    }
    return arrays;
  }

  void watch(TaskRun& run, const Needs& needs, const Launch& launch) {
    const size_t log_bytes = needs.bytes[static_cast<size_t>(Store::WatchLog)];
    for (Watch& each : launch.watches) {
      Field& field = *launch.fields[each.buffer];
      size_t copy_bytes = 0;
      for (const Box& box : each.boxes) copy_bytes += field.region(box).bytes();
      if (field.space().is_host || copy_bytes <= log_bytes) {
        each.saved = std::make_shared<SavedBoxes>(field, each.boxes);
      } else {
        const std::shared_ptr<Room>& log = run.watch_logs[each.buffer] =
            std::make_shared<Room>(gpu_->make_room(Store::WatchLog, log_bytes));
        each.saved = std::make_shared<LoggedCells>(*gpu_, field, each.boxes, log);
      }
    }
  }

  std::vector<Call> make_calls(const TaskRun& run, const compiler::AnalysedTask& analysed, const LoadedTask& task,
                               const Needs& needs, const Launch& launch, std::span<std::byte* const> arrays,
                               uint64_t site) {
    const auto word = [&](const Argument& argument) -> uint64_t {
      using Kind = Argument::Kind;
      const auto axis = [&] { return launch.range.axes[argument.index]; };
      switch (argument.kind) {
        case Kind::Parameter: return launch.parameters[argument.index].bits;
        case Kind::Array: return address_of(arrays[argument.index]);
        case Kind::Begin: return axis().begin;
        case Kind::Extent: return int64_t{axis().end} - axis().begin;
        case Kind::Threads: return needs.threads;
        case Kind::IsLong: return needs.is_long ? 1 : 0;
        default: return site;
      }
    };
    const auto room = [&](Store store, int buffer) -> std::shared_ptr<const Room> {
      if (store != Store::WatchLog) return run.rooms[static_cast<size_t>(store)];
      return run.watch_logs.contains(buffer) ? run.watch_logs.at(buffer) : nullptr;
    };
    const Bindings bindings{std::cref(word), std::cref(room)};
    std::vector<Call> calls;
    calls.push_back(gpu_->queue.bind(task.kernel, needs.blocks, bindings));
    if (needs.threads == 1 && analysed.reductions.empty()) calls[0].launch.threads = 1;
    if (analysed.task.block_size != 0) calls[0].launch.threads = analysed.task.block_size;
    if (!task.puts_off) return calls;
    const auto finish = [&](FixedKernel::Kind kind, Store store, size_t entry_size) {
      const size_t entries = needs.bytes[static_cast<size_t>(store)] / entry_size;
      calls.push_back(
          gpu_->queue.bind(gpu_->kernels->fixed({kind}), count_blocks(static_cast<double>(entries)), bindings));
    };
    const bool is_exact = needs.variant.concurrency == Concurrency::Exact;
    if (is_exact) finish(FixedKernel::Kind::RoundTerms, Store::Terms, sizeof(compiler::gpu::PendingTerm));
    finish(is_exact ? FixedKernel::Kind::AddExact : FixedKernel::Kind::AddWidened, Store::Sums,
           sizeof(compiler::gpu::PendingSum));
    return calls;
  }

  const device::Context& context_;
  const Options& options_;
  Warnings& warnings_;
  std::shared_ptr<GpuSpace> gpu_;
  std::shared_ptr<MemorySpace> space_;
  std::shared_ptr<compiler::Backend> backend_;
  std::array<Block, kStores> shared_;
  uint64_t sites_ = 0;
  size_t guessed_bytes_ = 0;
};

}  // namespace
}  // namespace pullback::runtime::gpu

namespace pullback::runtime {

std::unique_ptr<Device> make_gpu_device(const Options& options, Warnings& warnings) {
  const device::Context& context = device::Context::open();
  auto made = std::make_unique<gpu::GpuDevice>(context, options, warnings);
  gpu::require_self_test(*made, context.identity, made->compiler());
  return made;
}

}  // namespace pullback::runtime
