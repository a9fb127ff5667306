#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <cstring>
#include <vector>

namespace pullback::python {

/// The words of memory that some reads of Python objects depended on. While they stay the same, so do the reads, and
/// comparing them takes a tenth of the time of reading again.
///
/// They are compared in order, so a word may lie in any memory that the earlier ones show to be alive.
class Footprint {
 public:
  /// False until `complete` is called, and after a read that it could not follow.
  bool is_unchanged() const {
    if (state_ != State::Complete) return false;
    for (const Word& word : words_) {
      if (load(word.address) != word.bits) return false;
    }
    return true;
  }

  void restart();
  void complete();
  void give_up() { state_ = State::Unknown; }

  /// The word that starts at `place`.
  template <class T>
  void note(const T* place) {
    const auto* address = static_cast<const void*>(place);
    if (state_ == State::Noting) words_.push_back({address, load(address)});
  }
  /// `value` is what the dict has for `key`, or null. `key` becomes the dict's own object, which must be kept alive.
  /// `hint` speeds up the next call for that key.
  void note_entry(PyObject* dict, nanobind::object& key, PyObject* value, Py_ssize_t& hint);
  void note_length(PyObject* sequence) { note(&reinterpret_cast<PyVarObject*>(sequence)->ob_size); }
  void note_element(PyObject* sequence, Py_ssize_t index);
  void note_dict_of(PyObject* object);
  /// What a class and its bases define.
  void note_class(PyTypeObject* type);

 private:
  enum class State : uint8_t { Unknown, Noting, Complete };
  struct Word {
    const void* address;
    uintptr_t bits;
  };

  static uintptr_t load(const void* address) {
    uintptr_t bits = 0;
    std::memcpy(&bits, address, sizeof(bits));
    return bits;
  }

  State state_ = State::Unknown;
  std::vector<Word> words_;
  const PyObject* latest_dict_ = nullptr;  // Whose table is noted already.
};

}  // namespace pullback::python
