#include "npy/read.h"

#include <fmt/ranges.h>

#include <bit>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/complex.h"
#include "core/fail.h"
#include "npy/element.h"
#include "npy/header.h"

namespace pullback::npy {
namespace {

constexpr size_t kLongestHeader = size_t{1} << 20;

// A stream that may be a pipe, with a look at its first bytes.
class Source {
 public:
  explicit Source(std::istream& stream) : stream_(stream) {
    if (const std::streamoff start = stream.tellg(); start >= 0 && stream.seekg(0, std::ios::end)) {
      left_ = stream.tellg() - start;
      stream.seekg(start);
    }
    stream.clear();
    ahead_.resize(kMagic.size());
    ahead_.resize(stream.read(ahead_.data(), std::ssize(ahead_)).gcount());
  }

  std::string_view opening() const { return ahead_; }
  /// Unknown for a pipe.
  std::optional<int64_t> bytes_left() const { return left_; }
  bool has_ended() { return ahead_.empty() && stream_.peek() == std::istream::traits_type::eof(); }

  /// Returns how many bytes there were.
  int64_t take(void* to, size_t count) {
    const size_t seen = ahead_.copy(static_cast<char*>(to), count);
    ahead_.erase(0, seen);
    stream_.read(static_cast<char*>(to) + seen, static_cast<std::streamsize>(count - seen));
    if (stream_.bad()) fail("reading it failed: {}", std::strerror(errno));
    const int64_t taken = static_cast<int64_t>(seen) + stream_.gcount();
    if (left_) *left_ -= taken;
    return taken;
  }

  std::string take_header_part(size_t count) {
    std::string text(count, '\0');
    if (take(text.data(), count) != std::ssize(text)) fail("it is truncated: it ends inside its header");
    return text;
  }

 private:
  std::istream& stream_;
  std::optional<int64_t> left_;
  std::string ahead_;
};

Header read_header(Source& source) {
  const std::string opening = source.take_header_part(kMagic.size() + 2);
  const int major = static_cast<unsigned char>(opening[kMagic.size()]);
  const int minor = static_cast<unsigned char>(opening.back());
  if (major < 1 || major > 3 || minor != 0) fail("it has version {}.{} but must have 1.0, 2.0 or 3.0", major, minor);
  const std::string digits = source.take_header_part(major == 1 ? 2 : 4);
  size_t length = 0;
  for (size_t i = digits.size(); i-- > 0;) length = length << 8 | static_cast<unsigned char>(digits[i]);
  if (length > kLongestHeader) fail("its header claims {} bytes but may have {} at most", length, kLongestHeader);
  return parse_header(source.take_header_part(length));
}

Array read_data(Source& source, DType dtype, const Shape& shape) {
  const int64_t needed = dense_bytes(dtype, shape);
  const auto require = [&](int64_t found) {
    if (found == needed) return;
    fail("it has {} bytes of data but {} {} takes {}{}", found, name_of(dtype), shape, needed,
         found < needed ? ", so it is truncated or holds something else" : "");
  };
  // Before allocating, since the shape may be a lie.
  if (const auto left = source.bytes_left()) require(*left);
  Array array(dtype, shape);
  require(source.take(array.memory.data(), needed));
  if (!source.has_ended()) fail("it has more than the {} bytes that {} {} takes", needed, name_of(dtype), shape);
  return array;
}

void swap_bytes(const Array& array) {
  const size_t part = size_of(real_dtype(array.dtype));
  for (size_t at = 0; at < array.memory.size(); at += part) {
    std::reverse(array.memory.data() + at, array.memory.data() + at + part);
  }
}

Array from_fortran_order(const Array& array) {
  Tensor view = array.view();
  std::ranges::reverse(view.shape);
  view.strides = strides_of(view);
  std::ranges::reverse(view.shape);
  std::ranges::reverse(view.strides);
  return gather(view);
}

bool holds_bits_of(DType saved, DType meant) {
  const bool numpy_lacks_it = meant == DType::BFloat16 || meant == DType::Complex32 || is_opaque(meant);
  return numpy_lacks_it && saved >= DType::Int8 && saved <= DType::UInt64 && size_of(saved) == size_of(meant);
}

Array with_dtype(Array array, DType dtype) {
  if (array.dtype == dtype || holds_bits_of(array.dtype, dtype)) {
    array.dtype = dtype;
    return array;
  }
  if (!is_float(array.dtype) || !is_float(dtype)) {
    fail("it holds {}, which cannot be read as {}", name_of(array.dtype), name_of(dtype));
  }
  if (size_of(array.dtype) == size_of(dtype)) {
    fail("it holds {}, so {} could mean its bits or its values; save bits as uint16 and values as float32",
         name_of(array.dtype), name_of(dtype));
  }
  Array converted(dtype, array.shape);
  for (int64_t i = 0, count = array.size(); i < count; ++i)
    store(dtype, load(array.dtype, array.at(i)), converted.at(i));
  return converted;
}

Array read_npy(Source& source, const Contents& stated, const Contents& if_unstated) {
  const Header header = read_header(source);
  const std::optional<DType> meant = stated.dtype ? stated.dtype : header.dtype ? header.dtype : if_unstated.dtype;
  if (!header.dtype && !(meant && is_opaque(*meant))) {
    fail("it holds bytes of no stated type; name their 8-bit float type, as in FILE:float8_e4m3fn");
  }
  Array array = read_data(source, header.dtype.value_or(*meant), header.shape);
  if (header.is_big_endian != (std::endian::native == std::endian::big)) swap_bytes(array);
  if (header.is_fortran_order) array = from_fortran_order(array);
  if (stated.shape) {
    if (std::cmp_not_equal(dense_bytes(array.dtype, *stated.shape), array.memory.size())) {
      fail("it has shape {}, which cannot be read as {}", array.shape, *stated.shape);
    }
    array.shape = *stated.shape;
  }
  return with_dtype(std::move(array), *meant);
}

Array read_either(std::istream& stream, bool may_be_raw, const Contents& stated, const Contents& if_unstated) {
  Source source(stream);
  const std::string_view opening = source.opening();
  if (opening == kMagic) return read_npy(source, stated, if_unstated);
  const std::optional<DType> dtype = stated.dtype ? stated.dtype : if_unstated.dtype;
  const std::optional<Shape>& shape = stated.shape ? stated.shape : if_unstated.shape;
  if (may_be_raw && dtype && shape) return read_data(source, *dtype, *shape);
  if (opening.empty()) fail("it is empty");
  if (kMagic.starts_with(opening)) fail("it is truncated: it ends inside its header");
  if (opening.starts_with("PK\3\4"))
    fail("it is a zip archive, as .npz and .pt files are; save one array with np.save");
  fail("it is not a .npy file; {}give raw data its dtype and shape, as in x.bin:float16:2x3",
       may_be_raw ? "" : "rename it and ");
}

}  // namespace

Array read(std::istream& stream, const Contents& stated, const Contents& if_unstated) {
  return read_either(stream, true, stated, if_unstated);
}

Array read_file(const std::string& path, const Contents& stated, const Contents& if_unstated) {
  try {
    if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) fail("it is a folder");
    std::ifstream stream(path, std::ios::binary);
    if (!stream) fail("{}", std::strerror(errno));
    return read_either(stream, !path.ends_with(".npy"), stated, if_unstated);
  } catch (const Error& error) {
    fail("cannot read {}: {}", path, error.what());
  }
}

}  // namespace pullback::npy
