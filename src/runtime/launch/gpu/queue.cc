#include "runtime/launch/gpu/queue.h"

#include <algorithm>
#include <cstring>

#include "core/fail.h"
#include "core/scope_exit.h"
#include "runtime/launch/device.h"
#include "runtime/launch/faults.h"

namespace pullback::runtime::gpu {
namespace {

using compiler::gpu::Status;

constexpr size_t kPrintBytes = size_t{16} << 20;
// What the host remembers between waits is bounded by this many commands.
constexpr size_t kMaxCommands = 16384;
// Idle blocks may keep this share of the device for reuse, and the rest goes back for PyTorch and others.
constexpr size_t kIdleShare = 16;

}  // namespace

Queue::Queue(const device::Context& context, const Options& options, Warnings& warnings)
    : context_(context),
      options_(&options),
      warnings_(&warnings),
      pool_(std::make_shared<device::MemoryPool>(context)),
      stream_(context),
      interrupt_(context) {
  // Not among the initialisers, since a failure looks at the other members.
  status_ = allocate(sizeof(Status));
  stream_.clear(address_of(status_.data()), sizeof(Status));
}

void Queue::close() noexcept {
  // The front end's hooks may no longer be called.
  const Options quiet{.print = options_->print ? [](std::string_view) {} : options_->print};
  options_ = &quiet;
  if (!device::Context::is_forked()) settle();
  options_ = nullptr;
  error_ = nullptr;
  kept_.clear();
  reporters_.clear();
  prints_.reset();
  pool_->close();
}

// While a pause is dealt with, a block that has lately become idle may still belong to a command that is yet to be sent
// again.
Block Queue::allocate(size_t bytes) {
  if (bytes == 0) return {};
  device::Context::require_unforked();
  std::shared_ptr<std::byte> memory = pool_->reuse(bytes, /*only_if_settled=*/resuming_ != 0);
  // A program that never waits must still give back what it has dropped.
  if (!memory && resuming_ == 0 && pool_->idle_bytes() > context_.memory_bytes / kIdleShare) settle();
  if (!memory) memory = pool_->allocate(bytes);
  if (!memory && resuming_ == 0) {
    settle();
    pool_->trim(0);
    memory = pool_->allocate(bytes);
  }
  if (!memory) {
    fail<OutOfMemory>("cannot allocate {} bytes on the GPU ({} of its {} MiB are free)", bytes,
                      pool_->free_bytes() >> 20, context_.memory_bytes >> 20);
  }
  return {std::move(memory), bytes};
}

Block Queue::scratch(Store store, size_t bytes) {
  Block& block = scratch_[static_cast<size_t>(store)];
  if (block.size < bytes) block = allocate(bytes);
  return block;
}

void Queue::trim_scratch(Store store, size_t bytes) noexcept {
  if (Block& block = scratch_[static_cast<size_t>(store)]; block.size > bytes) block = {};
}

const std::shared_ptr<Room>& Queue::prints() {
  if (!prints_) prints_ = std::make_shared<Room>(Room{allocate(kPrintBytes), kPrintBytes});
  return prints_;
}

Call Queue::bind(const Kernel& kernel, unsigned blocks, const Bindings& bindings) {
  using Kind = Argument::Kind;
  Call call{{kernel.module, blocks, compiler::gpu::kBlockThreads, std::vector<uint64_t>(kernel.arguments.size())}};
  for (size_t position = 0; position < kernel.arguments.size(); ++position) {
    const Argument& argument = kernel.arguments[position];
    uint64_t& word = call.launch.words[position];
    if (argument.kind == Kind::Launch) {
      call.late.push_back({position});
    } else if (argument.kind != Kind::Address && argument.kind != Kind::Size) {
      word = bindings.word(argument);
      // Even an array without elements needs an address that can be read.
      if (argument.kind == Kind::Array && word == 0) word = address_of(status_.data());
    } else if (argument.store == Store::Status || argument.store == Store::Interrupt) {
      word = argument.store == Store::Status ? address_of(status_.data()) : interrupt_.address();
    } else if (std::shared_ptr<const Room> room = bindings.room(argument.store, argument.index)) {
      call.late.push_back({position, std::move(room), argument.kind == Kind::Size});
    }
  }
  return call;
}

template <class Action>
void Queue::guarded(const Action& action) noexcept {
  try {
    action();
  } catch (...) {
    note_failure(std::current_exception());
  }
}

void Queue::note_failure(std::exception_ptr error, bool spares_forward_tasks) noexcept {
  if (!error_ || (!spares_forward_tasks && !drops_forward_tasks_)) error_ = std::move(error);
  if (!spares_forward_tasks) drops_forward_tasks_ = true;
  ++failures_;
}

void Queue::check() {
  device::Context::require_unforked();
  if (!drops_forward_tasks_ || is_reading_records_) return;
  if (resuming_ != 0) std::rethrow_exception(error_);
  drops_forward_tasks_ = false;
  try {
    std::rethrow_exception(std::exchange(error_, nullptr));
  } catch (const OutOfMemory& error) {
    throw LaunchesLost(error.what());
  }
}

void Queue::check_for_reverses() {
  check();
  if (error_ && resuming_ == 0) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Queue::push(Command command) noexcept {
  if (options_ == nullptr) return;
  if (printed_bytes_ != 0 && printed_bytes_ + command.printed_bytes > kPrintBytes) settle();
  const bool is_shared = command.touches_borrowed;
  guarded([&] { send(std::move(command)); });
  // The owner of borrowed memory must not see it before the command has really run.
  const bool must_finish = is_shared && (!followed_stream || !kept_.empty() || may_fail_);
  if (must_finish || std::max(kept_.size(), reporters_.size()) >= kMaxCommands) settle();
}

void Queue::send(Command command) {
  if (error_ && command.kind == Command::Kind::ReverseTask) drops_forward_tasks_ = true;
  if (drops_forward_tasks_ && command.kind != Command::Kind::Memory) return;
  if (command.reporter) reporters_.push_back(command.reporter);
  command.number = command.reporter ? static_cast<uint32_t>(reporters_.size()) : 0;
  is_busy_ = true;
  has_records_ = has_records_ || command.reporter;
  may_fail_ = may_fail_ || command.may_fail;
  printed_bytes_ += command.printed_bytes;
  const bool is_kept = command.may_pause || !kept_.empty();
  const bool is_shared = command.touches_borrowed;
  if (is_shared && followed_stream) stream_.follow(*followed_stream);
  for (Call& call : command.calls) {
    for (const auto& [position, room, is_size] : call.late)
      call.launch.words[position] = !room ? command.number : is_size ? room->size : address_of(room->block.data());
    device::KernelCall launch = is_kept ? call.launch : std::move(call.launch);
    const size_t bytes = launch.words.size() * sizeof(uint64_t);
    const bool is_direct = launch.words.size() <= compiler::gpu::kMaxDirectArguments;
    if (!is_direct) {
      // A copy cannot be paused, so it must not go to a block that anything else has used.
      if (long_arguments_.size < bytes) long_arguments_ = {pool_->allocate(bytes), bytes};
      if (!long_arguments_.memory)
        fail<OutOfMemory>("cannot allocate {} bytes on the GPU", std::exchange(long_arguments_.size, 0));
      stream_.upload(address_of(long_arguments_.data()), launch.words.data(), bytes);
      launch.words = {address_of(long_arguments_.data())};
    }
    stream_.launch(std::move(launch), /*may_hold=*/is_direct && !is_shared && !command.is_long);
  }
  if (is_shared && followed_stream) stream_.lead(*followed_stream);
  if (is_kept) kept_.push_back(std::move(command));
}

void Queue::wait() {
  device::Context::require_unforked();
  settle();
  check();
}

void Queue::catch_up() {
  if (!kept_.empty() || may_fail_) settle();
  check_for_reverses();
}

// After a pause the rest goes in batches that double, so that many pauses in a row do not cost their number squared.
void Queue::settle() noexcept {
  if (is_reading_records_) return;
  std::deque<Command> unsent;
  ++resuming_;
  for (size_t batch = 1; is_busy_ || !unsent.empty(); batch *= 2) {
    const size_t before = unsent.size();
    if (is_busy_) guarded([&] { read_records(unsent); });
    if (unsent.size() != before) batch = 1;
    for (size_t i = 0; i < batch && !unsent.empty(); ++i) {
      Command command = std::move(unsent.front());
      unsent.pop_front();
      guarded([&] {
        if (command.reporter && !drops_forward_tasks_) command.reporter->renew();
        send(std::move(command));
      });
    }
  }
  if (--resuming_ != 0) return;
  scratch_ = {};
  pool_->note_settled();
  pool_->trim(context_.memory_bytes / kIdleShare);
}

void Queue::wait_for_device() {
  bool is_interrupted = false;
  const ScopeExit reset([&] { interrupt_.set(0); });
  stream_.wait([&] {
    if (is_interrupted || !options_->poll) return;
    try {
      options_->poll();
    } catch (...) {
      note_failure(std::current_exception());
      is_interrupted = has_records_ = true;
      interrupt_.set(1);
    }
  });
}

void Queue::read_records(std::deque<Command>& unsent) {
  std::deque<Command> kept = std::exchange(kept_, {});
  Header header{};
  std::shared_ptr<Reporter> paused;
  std::vector<std::shared_ptr<Reporter>> finished;
  {
    const ScopeExit start_afresh([&] {
      is_busy_ = has_records_ = may_fail_ = is_reading_records_ = false;
      printed_bytes_ = 0;
      reporters_.clear();
    });
    is_reading_records_ = true;
    wait_for_device();
    if (has_records_) stream_.download(&header, address_of(status_.data()), sizeof(header));
    differed_ = differed_ || header.differs != 0;

    const bool is_full = header.full != 0;
    if (header.paused != 0) paused = reporters_.at(header.paused - 1);
    const auto last_run = std::ranges::find(kept, header.paused, &Command::number);
    if (paused && last_run != kept.end())
      unsent.insert(unsent.begin(), std::move_iterator(last_run + (is_full ? 0 : 1)), std::move_iterator(kept.end()));
    guarded([&] { read_prints(header, is_full ? header.paused : 0); });
    if (header.any_warning != 0) read_warnings();
    if (header.failed != 0 && header.failed != Status::kInterrupted && !is_full) {
      std::vector<uint64_t> words(Status::kFaultWords);
      stream_.download(words.data(), address_of(status_.data()) + offsetof(Status, fault), sizeof(Status::fault));
      guarded([&] { reporters_.at(header.failed - 1)->raise(std::vector<uint32_t>(words.begin(), words.end())); });
    }
    if ((header.paused | header.failed | header.any_warning | header.print_cursor | header.differs) != 0)
      stream_.clear(address_of(status_.data()), sizeof(Status));
    if (header.failed == 0) finished.swap(reporters_);
    if (header.failed == 0 && paused) finished.resize(header.paused - 1);
  }
  for (const std::shared_ptr<Reporter>& reporter : finished) guarded([&] { reporter->finish(); });
  if (paused && header.full != 0) {
    paused->make_room(header.full);
  } else if (paused && !drops_forward_tasks_) {
    paused->note_strays(header.strays);
  }
}

void Queue::read_prints(const Header& header, uint32_t undone) {
  using compiler::gpu::PrintRecord;
  if (header.print_cursor == 0) return;
  std::vector<Scalar> words(header.print_end / sizeof(Scalar));
  stream_.download(words.data(), address_of(prints_->block.data()), header.print_end);
  std::vector<std::pair<PrintRecord, const Scalar*>> lines;
  // Once a line is lost, so are all after it. So only if the undone launch kept none can it be another's that were.
  bool will_repeat_loss = false;
  for (const Scalar* next = words.data(); next != words.data() + words.size();) {
    PrintRecord record{};
    std::memcpy(&record, next, sizeof(record));
    next += sizeof(record) / sizeof(Scalar);
    if (record.launch != undone) lines.emplace_back(record, next);
    will_repeat_loss = will_repeat_loss || record.launch == undone;
    next += reporters_.at(record.launch - 1)->count_values(record.message);
  }
  // One iteration's lines are in the buffer in their order.
  std::ranges::sort(lines, {},
                    [](const auto& line) { return std::tuple(line.first.launch, line.first.iteration, line.second); });
  std::string text;
  for (const auto& [record, values] : lines) text += reporters_[record.launch - 1]->print(record.message, values);
  if (header.lost_lines != 0 && !will_repeat_loss) {
    warnings_->add(fmt::format("kernels printed more than the GPU's buffer of {} MiB holds, so {} lines were lost",
                               kPrintBytes >> 20, header.lost_lines));
  }
  if (!text.empty()) show_printed(*options_, text);
}

void Queue::read_warnings() {
  std::vector<compiler::gpu::WarningRecord> records(Status::kWarningRecords);
  stream_.download(records.data(), address_of(status_.data()) + offsetof(Status, warnings), sizeof(Status::warnings));
  std::ranges::sort(records, {}, [](const auto& record) { return std::pair(record.launch, record.access); });
  for (const compiler::gpu::WarningRecord& record : records) {
    if (record.key != 0) reporters_.at(record.launch - 1)->note_warning(record);
  }
}

void Queue::upload(std::byte* target, const void* source, size_t bytes) {
  wait();
  stream_.upload(address_of(target), source, bytes);
}

void Queue::download(void* target, const std::byte* source, size_t bytes) {
  wait();
  stream_.download(target, address_of(source), bytes);
}

void Queue::download_as_it_is(void* target, const std::byte* source, size_t bytes) {
  settle();
  stream_.download(target, address_of(source), bytes);
}

uint64_t Queue::read_finished(const std::byte* source) {
  uint64_t word = 0;
  stream_.download(&word, address_of(source), sizeof(word));
  return word;
}

bool Queue::find_difference(Command command) {
  wait();
  differed_ = false;
  has_records_ = true;
  push(std::move(command));
  wait();
  return differed_;
}

}  // namespace pullback::runtime::gpu
