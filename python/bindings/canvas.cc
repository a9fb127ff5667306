#include "canvas.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

namespace pullback::python {
namespace {

// Below this radius, it is quicker to measure every pixel than to find those that are wholly covered.
constexpr float kSmallRadius = 6;

// Four pixels of a column at a time. The last column is followed by room for three more.
constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(16)));
using Integers = int32_t __attribute__((vector_size(16)));
using Halves = uint16_t __attribute__((vector_size(16)));
constexpr Integers kSteps = {0, 1, 2, 3};

struct Range {
  int begin, end;
};

// The integers from `low` to `high` that are also in [0, count). A NaN gives none.
template <class Real>
Range between(Real low, Real high, int count) {
  if (!(high >= 0 && low < static_cast<Real>(count))) return {0, 0};
  low = std::max<Real>(low, 0);
  const int below = static_cast<int>(low);
  return {below + (static_cast<Real>(below) < low), static_cast<int>(std::min(high, static_cast<Real>(count - 1))) + 1};
}

Floats to_floats(Integers integers) { return __builtin_convertvector(integers, Floats); }

Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// A NaN becomes 0.
Floats to_unit(Floats x) {
  x = larger(x, Floats{});
  return x < 1 ? x : 1;
}

Floats roots(Floats x) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
  return x;
}

// Mixes the colour into some rows of a column. `coverage(rows)` says how much of it each is to get, from 0 to 1.
template <class Coverage>
void blend(Colour* column, Range range, Colour colour, const Coverage& coverage) {
  const auto ink = std::bit_cast<Halves>(Integers{} + static_cast<int32_t>(colour));
  for (int j = range.begin; j < range.end; j += kLanes) {
    const Integers rows = j + kSteps;
    const Integers share = __builtin_convertvector(to_unit(coverage(rows)) * 256, Integers) & (rows < range.end);
    const auto weight = std::bit_cast<Halves>(share | share << 16);
    const auto mix = [&](Halves old, Halves added) { return old * (256 - weight) + added * weight + 128; };
    Halves pixels;
    std::memcpy(&pixels, column + j, sizeof pixels);
    pixels = mix(pixels & 255, ink & 255) >> 8 | (mix(pixels >> 8, ink >> 8) & 0xFF00);
    std::memcpy(column + j, &pixels, sizeof pixels);
  }
}

class Painter {
 public:
  Painter(Colour* pixels, int width, int height) : pixels_(pixels), width_(width), height_(height) {}

  // As in Taichi, a circle's coordinates count from the middle of the first pixel.
  void paint(Circle circle) const {
    const float x = circle.centre.x * static_cast<float>(width_), y = circle.centre.y * static_cast<float>(height_);
    const float radius = std::min(circle.radius, kLargestRadius);
    const Range columns = between(x - radius, x + radius, width_), rows = between(y - radius, y + radius, height_);
    for (int i = columns.begin; i < columns.end; ++i) {
      const float across = square(static_cast<float>(i) - x);
      Colour* const pixels = column(i);
      const auto fade = [&](int begin, int end) {
        blend(pixels, {begin, end}, circle.colour,
              [&](Integers j) { return radius - roots(across + square(to_floats(j) - y)); });
      };
      if (radius < kSmallRadius) {
        fade(rows.begin, rows.end);
        continue;
      }
      const auto chord = [&](float reach) {
        const float half = std::sqrt(std::max(square(reach) - across, 0.0F));
        return half > 0 ? between(y - half, y + half, height_) : Range{0, 0};
      };
      const Range touched = chord(radius), covered = chord(radius - 1);
      if (covered.begin >= covered.end) {
        fade(touched.begin, touched.end);
        continue;
      }
      fade(touched.begin, covered.begin);
      std::fill(pixels + covered.begin, pixels + covered.end, circle.colour);
      fade(covered.end, touched.end);
    }
  }

  void paint(Line line) const {
    Place a = place(line.begin), b = place(line.end);
    if (!std::isfinite(a.x + a.y + b.x + b.y) || !(line.radius > 0)) return;
    if (a.x > b.x) std::swap(a, b);
    const double radius = std::min(line.radius, kLargestRadius), dx = b.x - a.x, dy = b.y - a.y;
    const double length = std::sqrt(dx * dx + dy * dy);
    const double ux = length > 0 ? dx / length : 1, uy = length > 0 ? dy / length : 0;
    const double bottom = std::min(a.y, b.y) - radius, top = std::max(a.y, b.y) + radius;
    // How the middle of the stroke rises, and how far up and down from there it reaches.
    const double slope = dx > 0 ? dy / dx : 0, reach = dx > 0 ? radius * length / dx : top - bottom;
    const Range columns = between(a.x - radius, b.x + radius, width_);
    for (int i = columns.begin; i < columns.end; ++i) {
      const double x = i - a.x, middle = a.y + slope * x;
      const Range rows = between(std::max(middle - reach, bottom), std::min(middle + reach, top), height_);
      // The distances that are long need doubles, but they are the same for all rows.
      const double y = rows.begin - a.y, along = x * ux + y * uy;
      const auto across = static_cast<float>(y * ux - x * uy), before = static_cast<float>(-along);
      const auto beyond = static_cast<float>(along - length);
      blend(column(i), rows, line.colour, [&](Integers j) {
        const Floats up = to_floats(j - rows.begin), ahead = up * static_cast<float>(uy);
        const Floats outside = larger(larger(before - ahead, beyond + ahead), Floats{});
        return static_cast<float>(radius) - roots(square(outside) + square(across + up * static_cast<float>(ux)));
      });
    }
  }

  void paint(Triangle triangle) const {
    Place a = place(triangle.corners[0]), b = place(triangle.corners[1]), c = place(triangle.corners[2]);
    if (!std::isfinite(a.x + a.y + b.x + b.y + c.x + c.y)) return;
    // Every edge runs from left to right, so neighbours work out the same heights and leave no gap.
    if (a.x > b.x) std::swap(a, b);
    if (b.x > c.x) std::swap(b, c);
    if (a.x > b.x) std::swap(a, b);
    if (a.x == c.x) return;
    const double long_slope = (c.y - a.y) / (c.x - a.x);
    for (const auto& [from, to] : {std::pair{a, b}, std::pair{b, c}}) {
      if (from.x == to.x) continue;
      const double slope = (to.y - from.y) / (to.x - from.x);
      const Range columns = between(from.x, to.x, width_);
      for (int i = columns.begin; i < columns.end; ++i) {
        const double one = a.y + long_slope * (i - a.x), other = from.y + slope * (i - from.x);
        const Range rows = between(std::min(one, other), std::max(one, other), height_);
        for (int j = rows.begin; j < rows.end; ++j) column(i)[j] = triangle.colour;
      }
    }
  }

  void paint(const Stamp& stamp) const {
    const Image& image = stamp.coverage;
    const uint8_t* const bytes = std::get<const uint8_t*>(image.data);
    const auto part = [](int64_t first, int64_t length, int count) {
      return between(static_cast<double>(first), static_cast<double>(first + length - 1), count);
    };
    const Range columns = part(stamp.x, image.width, width_), rows = part(stamp.y, image.height, height_);
    for (int i = columns.begin; i < columns.end; ++i) {
      blend(column(i), rows, stamp.colour, [&](Integers j) {
        Integers shares{};
        for (int lane = 0; lane < kLanes && j[lane] < rows.end; ++lane)
          shares[lane] = bytes[(i - stamp.x) * image.strides[0] + (j[lane] - stamp.y) * image.strides[1]];
        return to_floats(shares) / 255;
      });
    }
  }

 private:
  static constexpr float kLargestRadius = 1e6;

  // In pixels, from the middle of the first.
  struct Place {
    double x, y;
  };

  template <class Real>
  static Real square(Real x) {
    return x * x;
  }

  Place place(Point point) const { return {double{point.x} * width_ - 0.5, double{point.y} * height_ - 0.5}; }
  Colour* column(int64_t i) const { return pixels_ + i * height_; }

  Colour* pixels_;
  int width_, height_;
};

template <class T>
uint32_t to_byte(T value) {
  if constexpr (std::is_integral_v<T>) {
    return value >> 8 * (sizeof(T) - 1);
  } else {
    // This order of the operands turns NaN into black.
    return static_cast<int32_t>(std::min<T>(255, std::max<T>(0, value * 255)));
  }
}

// Looking up is quicker than dividing.
constexpr std::array<float, 256> kByteValues = [] {
  std::array<float, 256> values{};
  for (int k = 0; k < 256; ++k) values[k] = static_cast<float>(k) / 255;
  return values;
}();

template <class T>
float to_float(T value) {
  if constexpr (std::is_same_v<T, uint8_t>) return kByteValues[value];
  return static_cast<float>(value) / (std::is_integral_v<T> ? static_cast<float>(std::numeric_limits<T>::max()) : 1);
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls `convert(channels, at, first pixel)` for each column, where `at(j, channel)` reads it. The usual strides are
// constants, so that the compiler can use vectors.
template <class Convert>
void for_each_column(const Image& image, const Convert& convert) {
  const auto walk = [&](const auto* data, auto channels, auto step, auto apart) {
    for (int64_t i = 0; i < image.width; ++i) {
      const auto at = [=, column = data + i * image.strides[0]](int64_t j, int channel) {
        return column[j * step + channel * apart];
      };
      convert(channels, at, i * image.height);
    }
  };
  const auto with_strides = [&](const auto* data, auto channels) {
    const auto [across, step, apart] = image.strides;
    if (step == 1) return walk(data, channels, Constant<1>{}, apart);
    if (step == channels && apart == 1) return walk(data, channels, channels, Constant<1>{});
    walk(data, channels, step, apart);
  };
  std::visit(
      [&](const auto* data) {
        if (image.channels == 1) return with_strides(data, Constant<1>{});
        if (image.channels == 2) return with_strides(data, Constant<2>{});
        if (image.channels == 3) return with_strides(data, Constant<3>{});
        with_strides(data, Constant<4>{});
      },
      image.data);
}

void pack(const Image& image, Colour* pixels) {
  for_each_column(image, [pixels, height = image.height](auto channels, auto at, int64_t first) {
    for (int64_t j = 0; j < height; ++j) {
      const uint32_t red = to_byte(at(j, 0));
      if constexpr (channels == 1) {
        pixels[first + j] = red << 16 | red << 8 | red;
      } else {
        pixels[first + j] = red << 16 | to_byte(at(j, 1)) << 8 | (channels > 2 ? to_byte(at(j, 2)) : 0);
      }
    }
  });
}

void widen(const Image& image, float* rgba) {
  for_each_column(image, [rgba, height = image.height](auto channels, auto at, int64_t first) {
    for (int64_t j = 0; j < height; ++j) {
      const auto channel = [&](int k, float absent) { return k < channels ? to_float(at(j, k)) : absent; };
      const float red = channel(0, 0);
      const Floats pixel{red, channel(1, red), channel(2, channels == 1 ? red : 0), channel(3, 1)};
      std::memcpy(rgba + 4 * (first + j), &pixel, sizeof pixel);
    }
  });
}

// Four by four pixels.
void transpose(const Colour* source, int64_t source_stride, Colour* target, int64_t target_stride) {
  Integers in[kLanes];
  for (int k = 0; k < kLanes; ++k) std::memcpy(&in[k], source + k * source_stride, sizeof in[k]);
  for (int k = 0; k < kLanes; ++k) {
    const Integers out{in[0][k], in[1][k], in[2][k], in[3][k]};
    std::memcpy(target + k * target_stride, &out, sizeof out);
  }
}

}  // namespace

void Canvas::set_image(Image image) {
  *this = Canvas(width_, height_, background_);
  image_ = std::move(image);
}

void Canvas::draw() {
  if (!pixels_) {
    const int64_t count = int64_t{width_} * height_;
    pixels_ = std::make_unique_for_overwrite<Colour[]>(count + kLanes - 1);
    std::fill_n(&pixels_[count], kLanes - 1, 0);
    if (image_) pack(*image_, pixels_.get());
    if (!image_) std::fill_n(pixels_.get(), count, background_);
  }
  const Painter painter(pixels_.get(), width_, height_);
  for (const auto& run : runs_) {
    std::visit([&](const auto& shapes) { std::ranges::for_each(shapes, [&](const auto& s) { painter.paint(s); }); },
               run);
    image_.reset();
  }
  runs_.clear();
  pending_ = 0;
}

void Canvas::read_floats(float* rgba) {
  if (image_ && runs_.empty()) return widen(*image_, rgba);
  const auto write = [rgba, count = int64_t{width_} * height_](auto colour_at) {
    for (int64_t k = 0; k < count; ++k) {
      const Colour colour = colour_at(k);
      const Floats pixel{kByteValues[colour >> 16 & 255], kByteValues[colour >> 8 & 255], kByteValues[colour & 255], 1};
      std::memcpy(rgba + 4 * k, &pixel, sizeof pixel);
    }
  };
  if (!pixels_ && runs_.empty()) return write([colour = background_](int64_t) { return colour; });
  draw();
  write([pixels = pixels_.get()](int64_t k) { return pixels[k]; });
}

void Canvas::read_rows(Colour* rows) {
  draw();
  // So many columns at a time fill whole lines of the cache.
  constexpr int64_t kColumns = 16;
  const int64_t width = width_, height = height_;
  const auto source = [=, pixels = pixels_.get()](int64_t i, int64_t j) { return pixels + i * height + j; };
  const auto target = [=](int64_t i, int64_t j) { return rows + (height - 1 - j) * width + i; };
  const int64_t whole_width = width - width % kColumns, whole_height = height - height % kLanes;
  for (int64_t first = 0; first < whole_width; first += kColumns) {
    for (int64_t j = 0; j < whole_height; j += kLanes) {
      for (int64_t i = first; i < first + kColumns; i += kLanes) transpose(source(i, j), height, target(i, j), -width);
    }
  }
  for (int64_t i = 0; i < width; ++i) {
    for (int64_t j = i < whole_width ? whole_height : 0; j < height; ++j) *target(i, j) = *source(i, j);
  }
}

}  // namespace pullback::python
