#include <nanobind/ndarray.h>

#include "bindings.h"
#include "canvas.h"

namespace pullback::python {
namespace {

template <class T, class Shape>
using Input = nb::ndarray<const T, Shape, nb::device::cpu>;
template <class T, class Shape>
using Output = nb::ndarray<T, Shape, nb::c_contig, nb::device::cpu>;

using Points = Input<float, nb::shape<-1, 2>>;
using Radii = Input<float, nb::ndim<1>>;
using Colours = Input<int64_t, nb::ndim<1>>;

Colour to_colour(int64_t number) { return static_cast<Colour>(number & 0xFFFFFF); }

Point point(const Points& points, size_t k) { return {points(k, 0), points(k, 1)}; }

// An array of one entry serves all shapes.
template <class Values>
auto entry(const Values& values, size_t k) {
  return values(values.shape(0) == 1 ? 0 : k);
}

// `ti.GUI` has told the user of any mistake by now.
void require(bool holds) {
  if (!holds) throw nb::value_error("an array does not fit the canvas or the other arrays");
}

template <class... Values>
size_t count_of(const Points& points, const Values&... others) {
  require(((others.shape(0) == points.shape(0) || (others.ndim() == 1 && others.shape(0) == 1)) && ...));
  return points.shape(0);
}

template <class T>
Image to_image(const Input<T, nb::ndim<3>>& array) {
  const auto length = [&](size_t axis) { return static_cast<int64_t>(array.shape(axis)); };
  require(length(2) >= 1 && length(2) <= 4);
  return {array.data(),
          length(0),
          length(1),
          length(2),
          {array.stride(0), array.stride(1), array.stride(2)},
          std::make_shared<Input<T, nb::ndim<3>>>(array)};
}

template <class Array>
bool has_shape(const Array& array, size_t first, size_t second) {
  return array.shape(0) == first && array.shape(1) == second;
}

template <class T>
void set_image(Canvas& canvas, const Input<T, nb::ndim<3>>& array) {
  require(has_shape(array, canvas.width(), canvas.height()));
  canvas.set_image(to_image<T>(array));
}

void add_circles(Canvas& canvas, const Points& centres, const Radii& radii, const Colours& colours) {
  for (size_t k = 0, count = count_of(centres, radii, colours); k < count; ++k)
    canvas.add(Circle{point(centres, k), entry(radii, k), to_colour(entry(colours, k))});
}

void add_lines(Canvas& canvas, const Points& begins, const Points& ends, const Radii& radii, const Colours& colours) {
  for (size_t k = 0, count = count_of(begins, ends, radii, colours); k < count; ++k)
    canvas.add(Line{point(begins, k), point(ends, k), entry(radii, k), to_colour(entry(colours, k))});
}

void add_triangles(Canvas& canvas, const Points& a, const Points& b, const Points& c, const Colours& colours) {
  for (size_t k = 0, count = count_of(a, b, c, colours); k < count; ++k)
    canvas.add(Triangle{{point(a, k), point(b, k), point(c, k)}, to_colour(entry(colours, k))});
}

}  // namespace

void bind_drawing(nb::module_& module) {
  nb::class_<Canvas>(module, "Canvas")
      .def("__init__", [](Canvas* self, uint16_t width, uint16_t height,
                          int64_t colour) { new (self) Canvas(width, height, to_colour(colour)); })
      .def("set_image", &set_image<uint8_t>, nb::arg().noconvert())
      .def("set_image", &set_image<uint16_t>, nb::arg().noconvert())
      .def("set_image", &set_image<float>, nb::arg().noconvert())
      .def("set_image", &set_image<double>, nb::arg().noconvert())
      .def("circle", [](Canvas& self, float x, float y, float radius,
                        int64_t colour) { self.add(Circle{{x, y}, radius, to_colour(colour)}); })
      .def("line", [](Canvas& self, float x0, float y0, float x1, float y1, float radius,
                      int64_t colour) { self.add(Line{{x0, y0}, {x1, y1}, radius, to_colour(colour)}); })
      .def("triangle", [](Canvas& self, float x0, float y0, float x1, float y1, float x2, float y2,
                          int64_t colour) { self.add(Triangle{{{{x0, y0}, {x1, y1}, {x2, y2}}}, to_colour(colour)}); })
      .def("circles", &add_circles)
      .def("lines", &add_lines)
      .def("triangles", &add_triangles)
      .def("stamp", [](Canvas& self, const Input<uint8_t, nb::ndim<3>>& coverage, int32_t x, int32_t y,
                       int64_t colour) { self.add(Stamp{to_image<uint8_t>(coverage), x, y, to_colour(colour)}); })
      .def(
          "read_floats",
          [](Canvas& self, const Output<float, nb::shape<-1, -1, 4>>& rgba) {
            require(has_shape(rgba, self.width(), self.height()));
            self.read_floats(rgba.data());
          },
          nb::arg().noconvert())
      .def(
          "read_rows",
          [](Canvas& self, const Output<Colour, nb::ndim<2>>& rows) {
            require(has_shape(rows, self.height(), self.width()));
            self.read_rows(rows.data());
          },
          nb::arg().noconvert());
}

}  // namespace pullback::python
