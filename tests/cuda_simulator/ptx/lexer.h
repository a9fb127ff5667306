#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "ptx/types.h"

namespace pullback::simulator {

// A token is one punctuation mark, a string, or a word. Dots belong to words, so `ld.global.f32` is one.
class Lexer {
 public:
  // Reads `text` from `start` to its end.
  Lexer(std::string_view text, size_t start);

  // Empty at the end.
  std::string_view peek() const { return token_; }
  std::string_view next();
  bool accept(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }
  void expect(std::string_view token);
  void skip_line();

  std::string_view identifier();
  bool at_number() const { return !token_.empty() && (token_[0] == '-' || (token_[0] >= '0' && token_[0] <= '9')); }
  int64_t integer();
  // A size or a count, which must be below 2^28.
  uint32_t count();
  // The bits of a literal of this type.
  uint64_t literal(Type type);

  uint32_t offset() const { return static_cast<uint32_t>(token_.data() - text_.data()); }
  // Blames the line of the last token that was taken.
  [[noreturn]] void fail(const std::string& message) const;

 private:
  uint64_t digits(std::string_view text, int base) const;
  uint64_t magnitude(std::string_view word) const;

  std::string_view text_;
  std::string_view token_;
  size_t previous_;
};

}  // namespace pullback::simulator
