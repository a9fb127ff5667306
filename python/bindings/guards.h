#pragma once

#include <span>
#include <vector>

#include "bindings.h"
#include "footprint.h"

namespace pullback::python {

/// The Python values that a kernel was compiled with: how to read each again, and what it must still be.
///
/// They are checked at every launch. Objects are reached from weak roots at each check, so none is kept alive.
class Guards {
 public:
  /// How a value is read from that of an earlier guard, its holder.
  enum class Read : uint8_t {
    Root,       ///< Has no holder. It is the guard's object, and once that is gone nothing under it is checked.
    Entry,      ///< Of a dict, by `key`.
    Element,    ///< Of a list or a tuple, at `number`.
    Slot,       ///< The member whose descriptor is given as the key.
    Cell,       ///< The contents of a function's cell `number`.
    Globals,    ///< Of a function.
    Dict,       ///< The holder's `__dict__`.
    Inherited,  ///< What the holder's class, or the holder if it is one, has for `key`, without binding it.
    Holder,     ///< The holder itself, to test it in another way.
    // These may run Python code.
    Attribute,
    Item,
    Call,  ///< `key(holder)`.
  };

  enum class Test : uint8_t {
    Present,
    Absent,
    Equal,      ///< To a constant, and of its type.
    Identical,  ///< To an object.
    OfType,
    OfLength,  ///< For a list or a tuple.
    Alias,     ///< The value of the guard with this number.
  };

  /// `expected` is an object or a number, as `test` needs. For a root, an identity or a type, `watch` is a weak
  /// reference that dies no later than that object.
  void add(int holder, Read read, nb::handle key, Test test, nb::handle expected, nb::handle watch);

  bool hold() { return surely_hold() || check(nullptr); }
  /// Quick, and runs no Python code, but may give false although they hold.
  bool surely_hold() const { return footprint_.is_unchanged(); }
  /// The guards that do not hold, without those under them.
  std::vector<int> failures();
  /// What each guard finds now, or None.
  nb::list values() const;

 private:
  struct Guard {
    Read read;
    Test test;
    int holder;
    Py_ssize_t number = 0;  // For an entry, where the dict last had it.
    Py_ssize_t expected_number = 0;
    PyObject* expected = nullptr;  // Only compared, unless `watch` shows that it is alive.
    nb::object key;
    nb::object watch;
    nb::object constant;
  };

  bool check(std::vector<int>* failed);
  static PyObject* fetch(const Guard& guard, PyObject* holder);
  static void note(Footprint& footprint, Guard& guard, PyObject* holder, PyObject* value);
  static bool passes(const Guard& guard, PyObject* value, std::span<const nb::object> values);

  std::vector<Guard> guards_;
  bool runs_python_ = false;
  Footprint footprint_;  // Of the last check that passed.
};

void bind_guards(nb::module_& module);

}  // namespace pullback::python
