#include "npy/element.h"

#include <charconv>
#include <cstring>
#include <type_traits>

#include "core/complex.h"
#include "core/fail.h"

namespace pullback::npy {
namespace {

// Calls `use` with a value of the C++ type that holds a dtype that is not complex.
template <class Use>
auto with_type(DType dtype, const Use& use) {
  switch (dtype) {
    case DType::Int8: return use(int8_t{});
    case DType::Int16: return use(int16_t{});
    case DType::Int32: return use(int32_t{});
    case DType::Int64: return use(int64_t{});
    case DType::UInt16: return use(uint16_t{});
    case DType::UInt32: return use(uint32_t{});
    case DType::UInt64: return use(uint64_t{});
    case DType::Float16: return use(Float16{});
    case DType::BFloat16: return use(BFloat16{});
    case DType::Float32: return use(float{});
    case DType::Float64: return use(double{});
    default: return use(uint8_t{});
  }
}

template <class Number, class... Base>
bool parse_whole_text(std::string_view text, Number& value, Base... base) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  return error == std::errc() && end == text.data() + text.size();
}

bool parse_complex(DType part, std::string_view text, std::byte* element) {
  std::byte* imaginary = element + size_of(part);
  if (!text.ends_with('j')) return parse_element(part, text, element) && parse_element(part, "0", imaginary);
  text.remove_suffix(1);
  if (parse_element(part, text, imaginary)) return parse_element(part, "0", element);
  // The sign that divides the parts is the one that leaves a number on each side.
  for (size_t at = text.find_first_of("+-", 1); at != std::string_view::npos; at = text.find_first_of("+-", at + 1)) {
    if (parse_element(part, text.substr(0, at), element) && parse_element(part, text.substr(at), imaginary))
      return true;
  }
  return false;
}

}  // namespace

long double load(DType dtype, const std::byte* element) {
  if (dtype == DType::Bool) return *element != std::byte{0} ? 1 : 0;
  return with_type(dtype, [&]<class T>(T value) -> long double {
    std::memcpy(&value, element, sizeof(T));
    return static_cast<std::conditional_t<std::is_class_v<T>, float, T>>(value);
  });
}

void store(DType dtype, long double value, std::byte* element) {
  with_type(dtype, [&]<class T>(T stored) {
    stored = static_cast<T>(static_cast<std::conditional_t<std::is_class_v<T>, double, T>>(value));
    std::memcpy(element, &stored, sizeof(T));
  });
}

std::string format_element(DType dtype, const std::byte* element) {
  if (const DType part = real_dtype(dtype); part != dtype) {
    const std::string imaginary = format_element(part, element + size_of(part));
    return fmt::format("{}{}{}j", format_element(part, element), imaginary.starts_with('-') ? "" : "+", imaginary);
  }
  const long double value = load(dtype, element);
  if (dtype == DType::Bool) return value != 0 ? "true" : "false";
  if (is_opaque(dtype)) return fmt::format("{:#04x}", static_cast<int>(value));
  if (dtype == DType::Float64) return fmt::format("{}", static_cast<double>(value));
  if (is_float(dtype)) return fmt::format("{}", static_cast<float>(value));
  return value < 0 ? std::to_string(static_cast<int64_t>(value)) : std::to_string(static_cast<uint64_t>(value));
}

bool parse_element(DType dtype, std::string_view text, std::byte* element) {
  if (const DType part = real_dtype(dtype); part != dtype) return parse_complex(part, text, element);
  if (dtype == DType::Bool) {
    const bool is_true = text == "true" || text == "True" || text == "1";
    *element = std::byte{is_true};
    return is_true || text == "false" || text == "False" || text == "0";
  }
  return with_type(dtype, [&]<class T>(T value) {
    if constexpr (std::is_class_v<T>) {
      double wide = 0;
      if (!parse_whole_text(text, wide)) return false;
      value = T(wide);
    } else if constexpr (std::is_floating_point_v<T>) {
      if (!parse_whole_text(text, value)) return false;
    } else {
      const int base = text.starts_with("0x") ? 16 : text.starts_with("0b") ? 2 : 10;
      if (base == 10 && is_opaque(dtype)) return false;
      if (!parse_whole_text(text.substr(base == 10 ? 0 : 2), value, base)) return false;
    }
    std::memcpy(element, &value, sizeof(T));
    return true;
  });
}

}  // namespace pullback::npy
