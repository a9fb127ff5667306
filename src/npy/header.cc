#include "npy/header.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "core/fail.h"
#include "npy/array.h"

namespace pullback::npy {
namespace {

constexpr size_t kMaxAxes = 64;  // NumPy's own limit.
constexpr size_t kDataAlignment = 64;
constexpr bool kIsBigEndian = std::endian::native == std::endian::big;

struct Code {
  std::string_view text;
  std::optional<DType> dtype;
};

// NumPy saves a type that it lacks as void. Of ours, one such type has two bytes and one has four.
constexpr auto kCodes = std::to_array<Code>({
    {"b1", DType::Bool},
    {"i1", DType::Int8},
    {"i2", DType::Int16},
    {"i4", DType::Int32},
    {"i8", DType::Int64},
    {"u1", DType::UInt8},
    {"u2", DType::UInt16},
    {"u4", DType::UInt32},
    {"u8", DType::UInt64},
    {"f2", DType::Float16},
    {"f4", DType::Float32},
    {"f8", DType::Float64},
    {"c8", DType::Complex64},
    {"c16", DType::Complex128},
    {"V2", DType::BFloat16},
    {"V4", DType::Complex32},
    {"V1", std::nullopt},
});

// A file's bytes may be anything, and a terminal obeys some of them.
std::string printable(std::string_view text) {
  std::string shown(text.substr(0, 40));
  std::ranges::replace_if(shown, [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return shown;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  Header dict() {
    std::vector<std::string_view> missing = {"descr", "fortran_order", "shape"};
    expect("{");
    while (!accept("}")) {
      const std::string_view key = string();
      if (std::erase(missing, key) == 0) fail("its header has an unknown or repeated key '{}'", printable(key));
      expect(":");
      if (key == "descr") descr();
      if (key == "shape") shape();
      if (key == "fortran_order") header_.is_fortran_order = flag();
      if (!accept(",") && !rest_.starts_with('}')) refuse("',' or '}'");
    }
    skip_space();
    if (!rest_.empty()) refuse("nothing more");
    if (!missing.empty()) fail("its header has no '{}'", missing.front());
    return header_;
  }

 private:
  [[noreturn]] void refuse(std::string_view expected) const {
    if (rest_.empty()) fail("its header is damaged: it ends where {} should come", expected);
    fail("its header is damaged: it has \"{}\" where {} should come", printable(rest_.substr(0, rest_.find("  "))),
         expected);
  }

  void skip_space() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  bool accept(std::string_view token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse(fmt::format("'{}'", token));
  }

  std::string_view string() {
    skip_space();
    const bool is_quoted = rest_.starts_with('\'') || rest_.starts_with('"');
    const size_t end = is_quoted ? rest_.find(rest_.front(), 1) : std::string_view::npos;
    if (end == std::string_view::npos) refuse("a string");
    const std::string_view text = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return text;
  }

  bool flag() {
    if (accept("True")) return true;
    if (!accept("False")) refuse("True or False");
    return false;
  }

  void descr() {
    if (accept("[")) fail("it holds records with named fields but must hold numbers; save one field");
    const std::string_view text = string();
    const bool has_order = text.find_first_of("<>|=") == 0;
    const std::string_view code = text.substr(has_order ? 1 : 0);
    header_.is_big_endian = text.starts_with('>') || (kIsBigEndian && !text.starts_with('<'));
    if (const auto* found = std::ranges::find(kCodes, code, &Code::text); found != kCodes.end()) {
      header_.dtype = found->dtype;
      return;
    }
    // ml_dtypes writes f1 for this one type, and some tools write a dtype's name.
    header_.dtype = code == "f1" ? DType::Float8E5M2 : dtype_named(code);
    if (header_.dtype) return;
    if (code.starts_with('O')) fail("it holds pickled Python objects but must hold numbers");
    fail("it has dtype '{}' but must hold booleans, integers, or floats or complex numbers with parts of up to 64 bits",
         printable(text));
  }

  void shape() {
    expect("(");
    while (!accept(")")) {
      if (header_.shape.size() == kMaxAxes) fail("its shape has more than {} axes", kMaxAxes);
      int64_t length = 0;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), length);
      if (error != std::errc() || length < 0) refuse("a length from 0 to 2^63 - 1");
      rest_.remove_prefix(end - rest_.data());
      header_.shape.push_back(length);
      accept("L");  // From Python 2.
      if (!accept(",") && !rest_.starts_with(')')) refuse("',' or ')'");
    }
  }

  std::string_view rest_;
  Header header_;
};

}  // namespace

Header parse_header(std::string_view text) { return Parser(text).dict(); }

std::string format_preamble(DType dtype, const Shape& shape) {
  if (shape.size() > kMaxAxes) fail("it would have {} axes but a .npy file holds {} at most", shape.size(), kMaxAxes);
  const auto* found = std::ranges::find(kCodes, dtype, &Code::dtype);
  const char order = size_of(dtype) == 1 ? '|' : kIsBigEndian ? '>' : '<';
  std::string dict =
      fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}", order,
                  found == kCodes.end() ? "V1" : found->text, fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
  const size_t used = kMagic.size() + 4 + dict.size() + 1;
  dict.append((kDataAlignment - used % kDataAlignment) % kDataAlignment, ' ') += '\n';
  // Version 1.0 suffices, since 64 axes take far less than its 65535 bytes.
  const std::array<char, 4> sizes = {1, 0, static_cast<char>(dict.size()), static_cast<char>(dict.size() >> 8)};
  return std::string(kMagic).append(sizes.data(), sizes.size()) + dict;
}

}  // namespace pullback::npy
