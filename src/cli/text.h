// The values of a command line. Each parser throws `InvalidArgument` with what it expected.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "npy/read.h"
#include "pullback/slice.h"

namespace pullback::cli {

/// Empty text has no parts.
std::vector<std::string> split(std::string_view text, char separator);
std::vector<std::string> words_of(std::string_view text);

int64_t parse_integer(std::string_view text);
double parse_real(std::string_view text);
bool parse_flag(std::string_view text);
/// "1,-2", which may stand in brackets.
std::vector<int64_t> parse_integers(std::string_view text);
/// "1.5" or "float16:1.5". Without `dtype` or a prefix, it is the first of int64, uint64, float64, bool and complex128
/// that holds the value.
npy::Array parse_scalar(std::string_view text, std::optional<DType> dtype);
/// A NumPy subscript such as "1:,None,...,-1".
Slice parse_subscript(std::string_view text);

/// `[FILE][:DTYPE[:SHAPE[@STRIDES]]]`, with no colon at the start.
struct TensorText {
  std::string path;
  npy::Contents contents;
  Shape strides;
};
TensorText parse_tensor(std::string_view text);

/// The candidates that `word` may be a slip for, as a question to end a message with. Empty if there are none.
std::string suggest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace pullback::cli
