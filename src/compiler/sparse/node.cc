#include "compiler/sparse/node.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <ranges>

#include "core/fail.h"
#include "core/rounding.h"

namespace pullback::compiler {
namespace {

constexpr int64_t kMaxExtent = std::numeric_limits<int32_t>::max();
constexpr int kMaxCellBits = 52;
constexpr int kMaxRootBits = 18;

// Short lists waste little in small pages, and long ones are read faster from large ones.
constexpr int64_t kLargestChunk = 1024;
constexpr int64_t kSmallestChunk = 8;
constexpr int64_t kCellsInFirstChunks = int64_t{1} << 22;

}  // namespace

Radix::Radix(int64_t keys) {
  while (divide_up(keys, int64_t{1} << shift(0)) > int64_t{1} << kMaxRootBits) ++levels;
  root_rows = static_cast<int32_t>(divide_up(keys, int64_t{kRowLength} << shift(0)));
}

Node::Node(const Node& parent, Kind kind, std::span<const int> letters, std::span<const int64_t> lengths, int64_t chunk)
    : kind_(kind),
      parent_(&parent),
      pager_(kind == Kind::Pointer || kind == Kind::Dynamic ? this : parent.pager_),
      gate_(kind == Kind::Dense ? parent.gate_ : this),
      axes_(parent.axes_),
      nesting_(parent.nesting_) {
  if (parent.kind_ == Kind::Dynamic) fail("a dynamic node can hold only fields, not another node");
  for (size_t i = 0; i < letters.size(); ++i) add_axis(letters[i], lengths[i]);
  if (rank() > kMaxAxes) fail("a node has {} axes but may have at most {}", rank(), kMaxAxes);
  if (kind == Kind::Dynamic) {
    if (letters.size() != 1) fail("a dynamic node has {} axes but must have one", letters.size());
    if (rank() == parent.rank()) fail("the axis of a dynamic node must be one that no node above it has");
    list_axis_ = static_cast<int>(std::ranges::find(axes_, letters[0], &Axis::letter) - axes_.begin());
  }
  double cells = 1;
  for (const Axis& axis : axes_) cells *= axis.extent;
  if (cells > static_cast<double>(int64_t{1} << kMaxCellBits))
    fail("a node has {:.3g} cells, more than the limit of 2^{}", cells, kMaxCellBits);
  if (pager_ == this) cut_into_pages(chunk);
  if (pager_ != nullptr) lay_out_page();
}

void Node::add_axis(int letter, int64_t length) {
  auto axis = std::ranges::lower_bound(axes_, letter, {}, &Axis::letter);
  if (axis == axes_.end() || axis->letter != letter) {
    axis = axes_.insert(axis, {letter, 1});
    nesting_.push_back(letter);
  }
  if (length < 1 || length > kMaxExtent / axis->extent)
    fail("an axis would have {} x {} cells but must have from 1 to {}", axis->extent, length, kMaxExtent);
  axis->extent *= static_cast<int32_t>(length);
  axis->page *= static_cast<int32_t>(length);
}

// The first chunks of all lists have neighbouring keys, since most lists are short.
void Node::cut_into_pages(int64_t chunk) {
  for (int number = rank(); number-- > 0;) {
    if (number == list_axis_) continue;
    Axis& axis = axes_[number];
    axis = {.letter = axis.letter, .extent = axis.extent, .key_stride = keys_, .pages = axis.extent};
    keys_ *= axis.extent;
  }
  if (list_axis_ < 0) return;
  Axis& axis = axes_[list_axis_];
  const int64_t most = parent_->gate_ == nullptr ? kCellsInFirstChunks / keys_ : kLargestChunk;
  const int64_t wanted = std::clamp(std::min(chunk, most), kSmallestChunk, kLargestChunk);
  axis.page = static_cast<int32_t>(std::bit_floor(static_cast<uint64_t>(wanted)));
  axis.pages = static_cast<int32_t>(divide_up(int64_t{axis.extent}, int64_t{axis.page}));
  axis.key_stride = keys_;
  keys_ *= axis.pages;
}

void Node::lay_out_page() {
  int64_t cells = 1;
  for (Axis& axis : std::views::reverse(axes_)) {
    axis.cell_stride = static_cast<int32_t>(cells);
    cells *= axis.page;
    if (cells > kMaxExtent / 2 / kFirstSlot)
      fail("a block under a pointer node has more than {} cells, the limit", kMaxExtent / 2 / kFirstSlot);
  }
  page_cells_ = static_cast<int32_t>(cells);
}

std::vector<std::pair<int, int32_t>> Node::scales_to(const Node& ancestor) const {
  std::vector<std::pair<int, int32_t>> scales;
  for (const Axis& coarse : ancestor.axes_) {
    const auto fine = std::ranges::find(axes_, coarse.letter, &Axis::letter);
    scales.emplace_back(fine - axes_.begin(), fine->extent / coarse.extent);
  }
  return scales;
}

Layout Node::layout(std::span<const int64_t> first, int components) const {
  std::vector<int64_t> shape;
  std::vector<int> nesting;
  std::vector<Layout::Axis> axes;
  for (const Axis& axis : axes_) {
    const int64_t lowest = first.empty() ? 0 : first[shape.size()];
    if (lowest > kMaxExtent - axis.extent) fail("an offset of {} puts indices outside the 32-bit range", lowest);
    shape.push_back(axis.extent);
    axes.push_back({static_cast<int32_t>(lowest), axis.extent, 0});
  }
  if (pager_ != nullptr) return {std::move(axes), components};
  nesting.reserve(nesting_.size());
  for (const int letter : nesting_)
    nesting.push_back(static_cast<int>(std::ranges::find(axes_, letter, &Axis::letter) - axes_.begin()));
  const std::vector<int64_t> zeros(shape.size());
  return {shape, first.empty() ? zeros : first, nesting, components};
}

Layout Node::pool_layout(int32_t slots, int components) const {
  const int64_t shape[] = {slots, page_cells_, components};
  constexpr int64_t kFirst[] = {0, 0, 0};
  constexpr int kNesting[] = {0, 1, 2};
  return {shape, kFirst, kNesting, 1};
}

Layout table_layout(int32_t rows) { return {{{0, rows, Radix::kRowLength}, {0, Radix::kRowLength, 1}}, 1}; }

Layout keys_layout(int32_t slots) { return {{{0, slots, 1}}, 1}; }

}  // namespace pullback::compiler
