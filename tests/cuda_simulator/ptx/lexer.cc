#include "ptx/lexer.h"

#include <fmt/core.h>

#include <bit>
#include <charconv>

#include "machine/error.h"
#include "machine/source.h"

namespace pullback::simulator {
namespace {

constexpr auto kInWord = [] {
  std::array<bool, 256> table{};
  for (int c = 0; c < 256; ++c) {
    table[c] = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '$' ||
               c == '%' || c == '.';
  }
  return table;
}();

bool in_word(char c) { return kInWord[static_cast<unsigned char>(c)]; }

}  // namespace

Lexer::Lexer(std::string_view text, size_t start) : text_(text), token_(text.substr(start, 0)), previous_(start) {
  next();
}

std::string_view Lexer::next() {
  const std::string_view taken = token_;
  previous_ = offset();
  const size_t size = text_.size();
  size_t start = previous_ + taken.size();
  while (start < size) {
    const char c = text_[start];
    if (c == ' ' || c == '\t' || c == '\n' || c == '\r') {
      ++start;
    } else if (c == '/' && text_.substr(start, 2) == "//") {
      start = std::min(size, text_.find('\n', start));
    } else if (c == '/' && text_.substr(start, 2) == "/*") {
      start = text_.find("*/", start + 2);
      if (start == text_.npos) fail("a comment never ends");
      start += 2;
    } else {
      break;
    }
  }
  size_t end = start;
  while (end < size && in_word(text_[end])) ++end;
  if (end == start && start < size) {
    if (text_[start] == '"') end = text_.find('"', start + 1);
    if (end == text_.npos) fail("a string never ends");
    ++end;
  }
  token_ = text_.substr(start, end - start);
  return taken;
}

void Lexer::expect(std::string_view token) {
  if (!accept(token)) fail(fmt::format("expected '{}' but found '{}'", token, token_));
}

void Lexer::skip_line() {
  const size_t end = std::min(text_.size(), text_.find('\n', previous_));
  while (offset() < end) next();
}

std::string_view Lexer::identifier() {
  const bool number = at_number();
  const std::string_view word = next();
  if (word.empty() || number || !in_word(word[0]) || word.find('.') != word.npos) {
    fail(fmt::format("'{}' is not a valid name", word));
  }
  return word;
}

uint64_t Lexer::digits(std::string_view text, int base) const {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc{} || end != text.data() + text.size()) fail(fmt::format("'{}' is not a number", text));
  return value;
}

uint64_t Lexer::magnitude(std::string_view word) const {
  if (word.ends_with('U')) word.remove_suffix(1);
  if (word.starts_with("0x") || word.starts_with("0X")) return digits(word.substr(2), 16);
  if (word.starts_with("0b")) return digits(word.substr(2), 2);
  return digits(word, word.starts_with('0') ? 8 : 10);
}

int64_t Lexer::integer() {
  const bool negative = accept("-");
  const uint64_t value = magnitude(next());
  return static_cast<int64_t>(negative ? 0 - value : value);
}

uint32_t Lexer::count() {
  const uint64_t value = magnitude(next());
  if (value >= 1 << 28) fail(fmt::format("{} is too large", value));
  return static_cast<uint32_t>(value);
}

uint64_t Lexer::literal(Type type) {
  const bool negative = accept("-");
  const std::string_view word = next();
  const bool single = word.size() == 10 && (word.starts_with("0f") || word.starts_with("0F"));
  const bool twice = word.size() == 18 && (word.starts_with("0d") || word.starts_with("0D"));
  double value = 0;
  if (single || twice) {
    const uint64_t bits = digits(word.substr(2), 16);
    if (!negative && is_in(type, single ? F32 | B32 : F64 | B64)) return bits;
    value = single ? std::bit_cast<float>(static_cast<uint32_t>(bits)) : std::bit_cast<double>(bits);
  } else if (word.find('.') != word.npos) {
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    if (error != std::errc{} || end != word.data() + word.size()) fail(fmt::format("'{}' is not a number", word));
  } else {
    if (is_in(type, kFloats | F16)) fail(fmt::format("expected a float but found '{}'", word));
    return negative ? 0 - magnitude(word) : magnitude(word);
  }
  if (!is_in(type, kFloats)) fail(fmt::format("expected an integer but found '{}'", word));
  if (negative) value = -value;
  return type == F32 ? std::bit_cast<uint32_t>(static_cast<float>(value)) : std::bit_cast<uint64_t>(value);
}

void Lexer::fail(const std::string& message) const {
  throw Error(CUDA_ERROR_INVALID_PTX, fmt::format("{}, at {}", message, quote_line(text_, previous_)));
}

}  // namespace pullback::simulator
