#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

namespace pullback::python {

/// 0xRRGGBB.
using Colour = uint32_t;

/// In the unit square, from the bottom left.
struct Point {
  float x, y;
};

// Radii are in pixels. As in Taichi, a circle or a line fades out over its last pixel, and a triangle has hard edges.
struct Circle {
  Point centre;
  float radius;
  Colour colour;
};

struct Line {
  Point begin, end;
  float radius;
  Colour colour;
};

struct Triangle {
  std::array<Point, 3> corners;
  Colour colour;
};

/// An array whose axes run to the right, upwards and over the channels. Strides count elements.
struct Image {
  std::variant<const uint8_t*, const uint16_t*, const float*, const double*> data;
  int64_t width, height, channels;
  std::array<int64_t, 3> strides;
  std::shared_ptr<const void> owner;
};

/// A letter: bytes that say how much of each pixel it covers, and the pixel of its bottom left corner.
struct Stamp {
  Image coverage;
  int64_t x, y;
  Colour colour;
};

/// The picture of a `ti.GUI`. Shapes are only noted until it is wanted, so a frame that nobody sees costs little.
class Canvas {
 public:
  Canvas(int width, int height, Colour background) : width_(width), height_(height), background_(background) {}

  int width() const { return width_; }
  int height() const { return height_; }

  /// Replaces everything. One channel is grey, and two are red and green. The image must not change afterwards.
  void set_image(Image image);

  template <class Shape>
  void add(Shape shape) {
    // A program that never shows a frame must not collect shapes for ever.
    if (++pending_ > kMostPending) draw();
    if (runs_.empty() || !std::holds_alternative<std::vector<Shape>>(runs_.back()))
      runs_.emplace_back(std::vector<Shape>{});
    std::get<std::vector<Shape>>(runs_.back()).push_back(std::move(shape));
  }

  /// Four floats for each pixel, column by column. An image with nothing on it keeps its own values.
  void read_floats(float* rgba);

  /// Row by row from the top, as screens and files have it.
  void read_rows(Colour* rows);

 private:
  static constexpr int64_t kMostPending = 1 << 20;

  void draw();

  int width_, height_;
  Colour background_;
  std::optional<Image> image_;
  std::vector<std::variant<std::vector<Circle>, std::vector<Line>, std::vector<Triangle>, std::vector<Stamp>>> runs_;
  int64_t pending_ = 0;
  // Column by column, as fields are. It is null until something is drawn.
  std::unique_ptr<Colour[]> pixels_;
};

}  // namespace pullback::python
