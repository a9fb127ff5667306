#include "cli/text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>
#include <numeric>

#include "core/fail.h"
#include "npy/element.h"

namespace pullback::cli {
namespace {

constexpr std::string_view kSpace = " \t\r\n";

std::string_view trim(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string_view without_brackets(std::string_view text) {
  text = trim(text);
  for (const std::string_view pair : {"[]", "()", "{}"}) {
    if (text.starts_with(pair[0]) && text.ends_with(pair[1])) return trim(text.substr(1, text.size() - 2));
  }
  return text;
}

// As in Python, a comma may follow the last.
std::vector<std::string> items_of(std::string_view text) {
  text = without_brackets(text);
  if (text.size() > 1 && text.ends_with(',')) text.remove_suffix(1);
  return split(text, ',');
}

template <class Value>
Value parse_as(std::string_view text, std::string_view expected) {
  Value value;
  if (!npy::parse_element(dtype_of<Value>, trim(text), reinterpret_cast<std::byte*>(&value))) {
    fail("'{}' is not {}", text, expected);
  }
  return value;
}

Shape parse_shape(std::string text) {
  if (text == "scalar") return {};
  if (text.empty()) fail("the shape is missing; write it as 2x3x4, or as scalar for no axes");
  std::ranges::replace(text, 'x', ',');
  Shape shape = parse_integers(text);
  if (std::ranges::any_of(shape, [](int64_t length) { return length < 0; })) fail("{} has a negative length", shape);
  return shape;
}

// Case and underscores are what differs between the spellings of one name.
std::string plain(std::string_view name) {
  std::string letters;
  for (const unsigned char letter : name) {
    if (letter != '_' && letter != '-') letters += static_cast<char>(std::tolower(letter));
  }
  return letters;
}

size_t edit_distance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t start = 0; !text.empty() && start <= text.size();) {
    const size_t end = std::min(text.find(separator, start), text.size());
    parts.emplace_back(text.substr(start, end - start));
    start = end + 1;
  }
  return parts;
}

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  for (text = trim(text); !text.empty(); text = trim(text.substr(words.back().size()))) {
    words.emplace_back(text.substr(0, text.find_first_of(kSpace)));
  }
  return words;
}

int64_t parse_integer(std::string_view text) { return parse_as<int64_t>(text, "a whole number of 64 bits"); }
double parse_real(std::string_view text) { return parse_as<double>(text, "a number"); }
bool parse_flag(std::string_view text) { return parse_as<bool>(text, "true or false"); }

std::vector<int64_t> parse_integers(std::string_view text) {
  std::vector<int64_t> values;
  for (const std::string& item : items_of(text)) values.push_back(parse_integer(item));
  return values;
}

npy::Array parse_scalar(std::string_view text, std::optional<DType> dtype) {
  if (const size_t colon = text.find(':'); colon != std::string_view::npos) {
    dtype = npy::dtype_named(text.substr(0, colon));
    if (!dtype) fail("'{}' is not a dtype", text.substr(0, colon));
    text.remove_prefix(colon + 1);
  }
  const std::vector<DType> natural = {DType::Int64, DType::UInt64, DType::Float64, DType::Bool, DType::Complex128};
  for (const DType candidate : dtype ? std::vector{*dtype} : natural) {
    npy::Array scalar(candidate, {});
    if (npy::parse_element(candidate, trim(text), scalar.at(0))) return scalar;
  }
  if (!dtype) fail("'{}' is not a number", text);
  fail("'{}' is not a value of {}{}", text, name_of(*dtype),
       npy::is_opaque(*dtype) ? "; give its bits, as in 0x3c" : "");
}

Slice parse_subscript(std::string_view text) {
  const std::vector<std::string> items = items_of(text);
  if (items.size() > 63) fail("it has {} items but may have 63 at most", items.size());
  Slice slice = {Shape(items.size()), Shape(items.size()), Shape(items.size(), 1)};
  for (size_t i = 0; i < items.size(); ++i) {
    const std::string_view item = trim(items[i]);
    const std::vector<std::string> parts = split(item, ':');
    const int64_t bit = int64_t{1} << i;
    const auto is_given = [&](size_t part) { return part < parts.size() && !trim(parts[part]).empty(); };
    if (item == "...") {
      slice.ellipsis_mask |= bit;
    } else if (item == "None") {
      slice.new_axis_mask |= bit;
    } else if (parts.size() <= 1) {
      slice.shrink_axis_mask |= bit;
      slice.begin[i] = parse_as<int64_t>(item, "an index, a range, None or ...");
    } else {
      if (parts.size() > 3) fail("'{}' has more than two colons", item);
      if (is_given(0)) slice.begin[i] = parse_integer(parts[0]);
      if (is_given(1)) slice.end[i] = parse_integer(parts[1]);
      if (is_given(2)) slice.strides[i] = parse_integer(parts[2]);
      slice.begin_mask |= is_given(0) ? 0 : bit;
      slice.end_mask |= is_given(1) ? 0 : bit;
    }
  }
  return slice;
}

TensorText parse_tensor(std::string_view text) {
  // From the end, since a path may have colons of its own.
  std::vector<std::string> parts = split(text, ':');
  if (parts.empty()) fail("it is empty but must be a file, or a dtype and a shape such as float16:2x3");
  TensorText tensor;
  if (parts.size() >= 2 && npy::dtype_named(parts.end()[-2])) {
    const size_t mark = parts.back().find('@');
    tensor.contents.shape = parse_shape(parts.back().substr(0, mark));
    if (mark != std::string::npos) {
      tensor.strides = parse_integers(parts.back().substr(mark + 1));
      if (tensor.strides.size() != tensor.contents.shape->size()) fail("it needs one stride for each axis");
    }
    parts.pop_back();
  }
  tensor.contents.dtype = npy::dtype_named(parts.back());
  if (tensor.contents.dtype) parts.pop_back();
  if (parts.size() > 1 && parts.back().find('/') == std::string::npos) {
    const auto is_file = [](const std::string& part) { return part.ends_with(".npy") || part.ends_with(".bin"); };
    const auto file = std::ranges::find_if(parts, is_file);
    if (file < parts.end() - 1) fail("'{}' is not a dtype such as float16; the form is FILE:DTYPE:SHAPE", file[1]);
  }
  tensor.path = fmt::to_string(fmt::join(parts, ":"));
  if (!tensor.path.empty() && !tensor.strides.empty()) fail("a file is dense, so it takes no strides");
  return tensor;
}

std::string suggest(std::string_view word, const std::vector<std::string>& candidates) {
  const std::string typed = plain(word.substr(0, 100));
  std::vector<std::string> nearest;
  size_t least = std::min<size_t>(typed.size() / 3, 3);
  for (const std::string& candidate : candidates) {
    const std::string known = plain(candidate);
    const bool is_affixed =
        known == typed + "optional" || known == "aclnn" + typed || typed == known + "getworkspacesize";
    const size_t distance = is_affixed ? 0 : edit_distance(typed, known);
    if (distance < least) nearest.clear();
    least = std::min(least, distance);
    if (distance == least) nearest.push_back(candidate);
  }
  return nearest.empty() ? "" : fmt::format(" Did you mean {}?", fmt::join(nearest, " or "));
}

}  // namespace pullback::cli
