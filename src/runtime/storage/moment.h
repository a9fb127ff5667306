#pragma once

#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "runtime/storage/field.h"

namespace pullback::runtime {

/// The values that fields have now. Each is copied only when something is about to change it, and not if it is all
/// zeros. It keeps no field alive.
class Moment final : public Field::Dependant {
 public:
  static constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

  /// With a `budget` of bytes, it does without the copies that would exceed that or that there is no memory for.
  static std::shared_ptr<Moment> make(std::span<const std::shared_ptr<Field>> fields, size_t budget = kUnlimited);

  /// Whether any of the fields may have changed.
  bool has_passed() const { return has_passed_; }
  size_t bytes() const { return bytes_; }
  /// Ignores all later changes.
  void close() { is_closed_ = true; }
  /// Gives the fields that have changed their values back.
  void restore() const;

 private:
  struct Saved {
    std::weak_ptr<Field> field;
    Block values;  ///< Empty for zeros.
  };

  void save(Field& field) override;

  size_t budget_ = kUnlimited;
  size_t bytes_ = 0;
  bool has_passed_ = false;
  bool is_closed_ = false;
  std::vector<Saved> saved_;
  std::vector<std::shared_ptr<const void>> pins_;
};

}  // namespace pullback::runtime
