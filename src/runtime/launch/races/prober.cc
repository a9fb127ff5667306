#include "runtime/launch/races/prober.h"

#include <algorithm>
#include <limits>
#include <set>

#include "compiler/ir/parameters.h"
#include "core/fail.h"
#include "core/scope_exit.h"
#include "runtime/storage/snapshot.h"

namespace pullback::runtime {

using compiler::Probe;

namespace {

// To keep more than this of a sparse field's table, for each iteration, costs more than to probe again.
constexpr double kTableBytesPerIteration = 256;
constexpr double kSmallTableBytes = 1 << 16;

}  // namespace

Prober::Prober(std::shared_ptr<compiler::Backend> backend, Probe probe)
    : backend_(std::move(backend)),
      probe_(std::move(probe)),
      runnable_(*backend_, probe_.signature, std::move(probe_.task)) {
  std::set<int> used;
  walk(runnable_.analysed().task.body, [&](const compiler::Instruction& instruction) {
    const auto number = static_cast<int>(instruction.immediate);
    if (instruction.op == compiler::Op::Param && number < probe_.pass) used.insert(number);
  });
  deciding_parameters_.assign(used.begin(), used.end());
  for (size_t number = 0; number < runnable_.footprints().size(); ++number) {
    if (runnable_.footprints()[number].buffer + 1 != std::ssize(probe_.signature.buffers)) inputs_.push_back(number);
  }
  key_.resize(deciding_parameters_.size() + probe_.begins.size() + inputs_.size());
  versions_.resize(inputs_.size());
}

void Prober::bind(const Launch& launch) {
  parameters_.assign(launch.parameters.begin(), launch.parameters.begin() + probe_.pass);
  parameters_.resize(probe_.signature.parameters.size());
  uint64_t span = probe_.stride;
  for (int axis = 0; axis < launch.range.rank; ++axis) {
    const auto [begin, end] = launch.range.axes[axis];
    parameters_[probe_.begins[axis]] = Scalar::of_int(Type::I64, begin);
    parameters_[probe_.extents[axis]] = Scalar::of_int(Type::I64, int64_t{end} - begin);
    span *= parameters_[probe_.extents[axis]].bits;
  }
  parameters_[probe_.span] = {span};
}

void Prober::find_regions(Device& device, const Launch& launch) {
  regions_.clear();
  if (!reads_data()) return;
  bind(launch);
  const std::span<const Box> boxes = runnable_.find_boxes(parameters_, launch.range);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Footprint& footprint = runnable_.footprints()[inputs_[i]];
    if (Field* field = launch.fields[footprint.buffer]; field == nullptr) {
      const Region local(launch.locals + footprint.buffer * sizeof(Scalar), Type::U64, 1);
      regions_.push_back({device.space().get(), local, 0, local.bytes()});
    } else if (const Box& box = boxes[inputs_[i]]; !box.empty()) {
      const Field& array = *field->find(footprint.plane);
      regions_.push_back({&array.space(), array.region(box), versions_[i], array.bytes()});
    }
  }
}

// Most launches are like the one before, which is seen here without a search.
std::optional<bool> Prober::recall(Device& device, const Launch& launch, std::span<const uint8_t> trusts_version) {
  bool is_as_before = true;
  const auto update = [&](uint64_t& word, uint64_t value) { is_as_before &= std::exchange(word, value) == value; };
  auto next = key_.begin();
  for (const int number : deciding_parameters_) update(*next++, launch.parameters[number].bits);
  for (const auto [begin, end] : std::span(launch.range.axes).first(launch.range.rank))
    update(*next++, uint64_t{static_cast<uint32_t>(begin)} << 32 | static_cast<uint32_t>(end));
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Footprint& footprint = runnable_.footprints()[inputs_[i]];
    Field* field = launch.fields[footprint.buffer];
    const bool has_version = field != nullptr && footprint.plane == Plane::Primal && !field->is_external() &&
                             !trusts_version.empty() && trusts_version[footprint.buffer] != 0;
    update(versions_[i], has_version ? field->version() : 0);
    is_as_before = is_as_before && has_version;
    // The same code may be given arrays of the host and of the device.
    update(*next++, field != nullptr && field->find(footprint.plane)->space().is_host ? 1 : 0);
  }
  if (is_as_before && answer_) return answer_;
  answer_.reset();
  find_regions(device, launch);
  return answer_ = verdicts_.find(key_, regions_);
}

bool Prober::decide(Device& device, const Launch& launch) {
  const bool races = run(device, launch)[Probe::kFound] != 0;
  const auto is_large_table = [&](size_t number) {
    const Field* field = launch.fields[runnable_.footprints()[number].buffer];
    return field != nullptr && field->is_resizable() &&
           static_cast<double>(field->bytes()) > kSmallTableBytes + kTableBytesPerIteration * launch.range.iterations();
  };
  if (std::ranges::none_of(inputs_, is_large_table)) verdicts_.add(key_, regions_, races);
  answer_ = races;
  return races;
}

std::optional<Race> Prober::name(Device& device, const Launch& launch) {
  const Header header = run(device, launch);
  if (header[Probe::kFound] == 0) return std::nullopt;
  const auto touch = [&](int64_t mark) {
    return Race::Touch{mark / probe_.stride, static_cast<int>(mark % probe_.stride)};
  };
  const auto [earlier, later] = std::minmax(header[Probe::kMark], header[Probe::kOtherMark]);
  Race race{touch(earlier), touch(later), {}};
  for (size_t axis = 0; axis < race.element.size(); ++axis)
    race.element[axis] = static_cast<int32_t>(header[Probe::kIndices + axis]);
  return race;
}

void Prober::make_room(Device& device) {
  double cells = Probe::kHeaderCells;
  for (const std::vector<compiler::Length>& area : probe_.areas) {
    double product = 1;
    for (const compiler::Length extent : area) product *= static_cast<double>(extent.in(parameters_));
    cells += product;
  }
  if (cells > std::numeric_limits<int32_t>::max())
    fail<OutOfMemory>("kernel {} writes too many elements for a search for races", probe_.signature.name);
  if (!marks_ || static_cast<double>(marks_->layout().cells()) < cells) {
    marks_.reset();
    marks_ = std::make_unique<Field>("a search for races", Type::I64,
                                     compiler::Layout({{0, static_cast<int32_t>(cells), 1}}, 1), device.space());
  }
  set_lengths(probe_.signature.buffers.back(), marks_->layout(), parameters_);
}

Prober::Header Prober::run(Device& device, const Launch& launch) {
  bind(launch);
  make_room(device);
  // Most probes run once, and their marks would only take up room.
  const ScopeExit let_go([&] {
    if (!std::exchange(has_run_, true)) marks_.reset();
  });
  parameters_[probe_.base] = Scalar::of_int(Type::I64, base_);
  base_ += parameters_[probe_.span].as_int();
  runnable_.owner = weak_from_this();
  std::vector<Field*> fields(launch.fields.begin(), launch.fields.end());
  fields.push_back(marks_.get());

  Snapshot overwritten;
  const std::span<const Box> boxes = runnable_.find_boxes(parameters_, launch.range);
  for (const size_t number : inputs_) {
    const Footprint& footprint = runnable_.footprints()[number];
    if (footprint.writes && fields[footprint.buffer] != nullptr)
      overwritten.save(*fields[footprint.buffer]->find(footprint.plane), boxes[number]);
  }
  MemorySpace& space = *device.space();
  const size_t local_bytes = launch.fields.size() * sizeof(Scalar);
  const bool has_locals = std::ranges::count(launch.fields, nullptr) != 0;
  const Block locals = has_locals ? space.allocate(local_bytes, MemorySpace::Contents::Unset) : Block{};

  const Region start = marks_->run_at(0, Probe::kHeaderCells);
  space.fill(start);
  for (int pass = 0; pass < probe_.passes; ++pass) {
    parameters_[probe_.pass] = Scalar::of_int(Type::I32, pass);
    if (has_locals) space.copy(locals.data(), launch.locals, local_bytes);
    const ScopeExit undo([&] { overwritten.restore(); });
    device.run(runnable_,
               {.fields = fields, .parameters = parameters_, .locals = locals.data(), .range = launch.range});
  }
  Header header{};
  space.download(start, reinterpret_cast<std::byte*>(header.data()));
  return header;
}

}  // namespace pullback::runtime
