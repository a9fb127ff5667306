// CPython has no cheap way to ask whether a dict has changed: its version tag is gone, and both that and a watcher fire
// for every other key too. So this file knows how a dict is laid out. On other versions, guards read everything again.
#include "footprint.h"

#include <utility>

namespace pullback::python {
namespace {

#if PY_VERSION_HEX < 0x030F0000 && !defined(Py_GIL_DISABLED)
constexpr bool kKnowsLayout = sizeof(void*) == 8;
#else
constexpr bool kKnowsLayout = false;
#endif

// Instances of a class share their keys, and each has an array of values, after this many words.
constexpr size_t kWordsBeforeValues = PY_VERSION_HEX < 0x030D0000 ? 0 : 1;

// The head of a `PyDictKeysObject`. A hash table follows, and then the entries.
struct Keys {
  Py_ssize_t references;
  uint8_t log2_size;
  uint8_t log2_table_bytes;
  uint8_t has_only_strings;  // If not, each entry starts with its hash.
  uint32_t version;
  Py_ssize_t usable;
  Py_ssize_t entries;

  // Its value is the next word, unless the keys are shared.
  PyObject* const* key_of(Py_ssize_t entry) const {
    const char* table = reinterpret_cast<const char*>(this + 1);
    auto* const* words = reinterpret_cast<PyObject* const*>(table + (size_t{1} << log2_table_bytes));
    return has_only_strings != 0 ? words + 2 * entry : words + 3 * entry + 1;
  }

  // `entries` if there is none.
  Py_ssize_t find(PyObject* key, Py_ssize_t hint) const {
    const auto has_key = [&](Py_ssize_t entry) {
      PyObject* const found = *key_of(entry);
      return found == key || (found != nullptr && PyUnicode_CheckExact(found) && PyUnicode_CheckExact(key) &&
                              PyUnicode_Compare(found, key) == 0);
    };
    if (hint < entries && has_key(hint)) return hint;
    Py_ssize_t entry = 0;
    while (entry < entries && !has_key(entry)) ++entry;
    return entry;
  }
};

}  // namespace

void Footprint::restart() {
  state_ = kKnowsLayout ? State::Noting : State::Unknown;
  words_.clear();
  latest_dict_ = nullptr;
}

void Footprint::complete() {
  if (state_ == State::Noting) state_ = State::Complete;
}

void Footprint::note_entry(PyObject* dict, nanobind::object& key, PyObject* value, Py_ssize_t& hint) {
  if (state_ != State::Noting) return;
  const auto* object = reinterpret_cast<const PyDictObject*>(dict);
  const auto* keys = reinterpret_cast<const Keys*>(object->ma_keys);
  if (std::exchange(latest_dict_, dict) != dict) {
    note(&object->ma_keys);
    note(&object->ma_values);
    note(&keys->log2_size);  // Another table may come to have this address.
  }
  hint = keys->find(key.ptr(), hint);
  if (hint == keys->entries) {
    if (value != nullptr) return give_up();
    note(&keys->usable);
    return note(&keys->entries);
  }
  PyObject* const* own_key = keys->key_of(hint);
  const auto* values = reinterpret_cast<PyObject* const*>(object->ma_values);
  PyObject* const* own_value = values == nullptr ? own_key + 1 : values + kWordsBeforeValues + hint;
  if (*own_value != value) return give_up();
  key = nanobind::borrow(*own_key);
  note(own_key);
  note(own_value);
}

void Footprint::note_element(PyObject* sequence, Py_ssize_t index) {
  note_length(sequence);
  if (PyList_Check(sequence)) note(&reinterpret_cast<PyListObject*>(sequence)->ob_item);
  note(PySequence_Fast_ITEMS(sequence) + index);
}

void Footprint::note_dict_of(PyObject* object) {
  PyObject** const place = _PyObject_GetDictPtr(object);
  place == nullptr ? give_up() : note(place);
}

void Footprint::note_class(PyTypeObject* type) { type->tp_version_tag == 0 ? give_up() : note(&type->tp_version_tag); }

}  // namespace pullback::python
