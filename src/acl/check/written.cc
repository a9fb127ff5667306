#include "acl/check/written.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace pullback::acl {
namespace {

constexpr size_t kBits = 64;
constexpr uint64_t kOnes = ~uint64_t{0};

// The bits of word number `word` that lie from `begin` to `end`.
uint64_t mask_of(size_t word, size_t begin, size_t end) {
  const size_t first = word * kBits;
  return (begin > first ? kOnes << (begin - first) : kOnes) & (end < first + kBits ? ~(kOnes << (end - first)) : kOnes);
}

}  // namespace

void WrittenBytes::set(size_t begin, size_t end, bool is_written) {
  end = std::min(end, size_);
  const size_t uniform = is_written ? size_ : 0;
  if (begin >= end || count_ == uniform) return;
  if (end - begin == size_) {
    count_ = uniform;
  } else {
    if (words_.empty()) words_.assign((size_ + kBits - 1) / kBits, is_written ? 0 : kOnes);
    for (size_t word = begin / kBits; word * kBits < end; ++word) {
      const uint64_t changed = mask_of(word, begin, end) & (is_written ? ~words_[word] : words_[word]);
      if (changed == 0) continue;
      words_[word] ^= changed;
      const size_t changes = changed == kOnes ? kBits : std::popcount(changed);
      count_ = is_written ? count_ + changes : count_ - changes;
    }
  }
  if (count_ == uniform) words_ = std::vector<uint64_t>();
}

size_t WrittenBytes::find(size_t begin, size_t end, bool is_written) const {
  if (is_written && begin >= size_) return begin;
  const size_t last = std::min(end, size_);
  if (words_.empty()) {
    if (begin < last && (count_ > 0) == is_written) return begin;
  } else {
    for (size_t word = begin / kBits; begin < last && word * kBits < last; ++word) {
      const uint64_t found = mask_of(word, begin, last) & (is_written ? words_[word] : ~words_[word]);
      if (found != 0) return word * kBits + std::countr_zero(found);
    }
  }
  return is_written ? last : end;
}

void WrittenBytes::set(const Footprint& footprint, bool is_written) {
  footprint.all_runs([&](size_t begin, size_t end) {
    set(begin, end, is_written);
    return count_ != (is_written ? size_ : 0);
  });
}

void WrittenBytes::copy(size_t to, const WrittenBytes& source, size_t from, size_t count) {
  std::vector<std::pair<size_t, size_t>> gaps;
  const size_t end = from + count;
  for (size_t at = source.find(from, end, false); at < end; at = source.find(gaps.back().second, end, false)) {
    gaps.emplace_back(at, source.find(at, end, true));
  }
  set(to, to + count, true);
  for (const auto& [gap_begin, gap_end] : gaps) set(gap_begin - from + to, gap_end - from + to, false);
}

std::optional<size_t> WrittenBytes::find_unwritten(const Footprint& footprint) const {
  if (count_ == size_) return std::nullopt;
  size_t found = 0;
  const bool is_whole = footprint.all_runs([&](size_t begin, size_t end) {
    found = find(begin, end, false);
    return found == end;
  });
  return is_whole ? std::nullopt : std::optional(found);
}

}  // namespace pullback::acl
