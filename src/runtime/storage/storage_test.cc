// A device's memory and the copies that are kept of it, against plain loops over arrays.
#include <random>

#include "compiler/autodiff/reverse.h"
#include "runtime/tape/undo_log.h"
#include "runtime/testing.h"

namespace pullback::runtime {
namespace {

using compiler::kReadMark;
using compiler::Layout;

constexpr std::array kTypes = {Type::Bool, Type::I8,  Type::U8,  Type::I16, Type::U16, Type::I32,
                               Type::U32,  Type::I64, Type::U64, Type::F32, Type::F64};

class Storage : public SessionTest {
 protected:
  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random); }

  // One in five has enough cells for gaps between its components.
  Layout any_layout() {
    std::vector<int64_t> shape(draw(0, 4));
    for (int64_t& extent : shape) extent = draw(1, 4);
    if (!shape.empty() && draw(0, 4) == 0) shape[draw(0, static_cast<int>(shape.size()) - 1)] = draw(60, 70);
    std::vector<int> nesting(shape.size());
    std::iota(nesting.begin(), nesting.end(), 0);
    std::ranges::shuffle(nesting, random);
    return {shape, std::vector<int64_t>(shape.size(), draw(-2, 2)), nesting, draw(1, 3)};
  }

  Box any_box(const Layout& layout) {
    Box box = Box::whole(layout);
    for (int axis = 0; axis < box.rank; ++axis) {
      if (draw(0, 1) == 0) continue;
      auto& [begin, end] = box.sides[axis];
      begin = draw(0, end - 1);
      end = draw(0, 15) == 0 ? begin : draw(begin + 1, end);
    }
    return box;
  }

  // Small, so that sums fit any type, and with many of the two values that mean something in a shadow.
  double any_number(Type type) {
    if (type == Type::Bool) return draw(0, 1);
    if (draw(0, 2) == 0) return is_float(type) && draw(0, 1) == 0 ? kReadMark : 0;
    return draw(1, 60);
  }

  // All of the memory, with the gaps.
  static void put(Field& field, const Numbers& numbers) {
    const Type type = field.type();
    std::vector<std::byte> image(field.bytes());
    for (size_t i = 0; i < numbers.size(); ++i)
      Scalar::of_float(type, numbers[i]).write(type, &image[i * size_of(type)]);
    field.space().upload(field.whole(), image.data());
  }
  Numbers scramble(Field& field) {
    Numbers numbers(field.layout().elements());
    for (double& number : numbers) number = any_number(field.type());
    put(field, numbers);
    return numbers;
  }

  // In the order of memory.
  static std::vector<int64_t> elements_of(const Layout& layout, const Box& box, int component = -1) {
    std::vector<int64_t> elements;
    for (int64_t element = 0; element < layout.elements(); ++element) {
      const int64_t cell = element % layout.plane();
      bool inside = cell < layout.cells() && (component < 0 || element / layout.plane() == component);
      for (int axis = 0; axis < layout.rank(); ++axis) {
        const int64_t index = cell / layout.axes()[axis].stride % layout.axes()[axis].extent;
        inside = inside && index >= box.sides[axis].begin && index < box.sides[axis].end;
      }
      if (inside) elements.push_back(element);
    }
    return elements;
  }

  // Gives the box a number that it has not had, in the field and in its `model`.
  void overwrite(Field& field, const Box& box, Numbers& model) {
    const double number = 100 + overwrites_++;
    field.space().fill(field.region(box), Scalar::of_float(field.type(), number));
    for (const int64_t element : elements_of(field.layout(), box)) model[element] = number;
  }

  SharedField make(Type type, const Layout& layout) { return session.make_field("field", type, layout); }

  std::mt19937 random{1};

 private:
  int overwrites_ = 0;
};
PULLBACK_ON_BOTH_DEVICES(Storage);

void apply_plainly(BulkOp op, double& a, double& b, double value) {
  switch (op) {
    case BulkOp::Fill: a = value; break;
    case BulkOp::Save: b = a; break;
    case BulkOp::Restore: a = b; break;
    case BulkOp::Swap: std::swap(a, b); break;
    case BulkOp::Drain: a += std::exchange(b, 0); break;
    case BulkOp::Retire:
      if (a != 0 || b == kReadMark) b = a;
      a = 0;
      break;
    case BulkOp::Reveal:
      if (b != kReadMark) a += b;
      b = kReadMark;
      break;
  }
}

TEST_P(Storage, EachBulkOpChangesItsRegionAndNothingElse) {
  for (int code = 0; code <= static_cast<int>(BulkOp::Reveal); ++code) {
    const auto op = static_cast<BulkOp>(code);
    const bool has_mark = op == BulkOp::Retire || op == BulkOp::Reveal;
    for (const Type type : kTypes) {
      if ((has_mark && !is_float(type)) || (op == BulkOp::Drain && type == Type::Bool)) continue;
      for (int trial = 0; trial < 20; ++trial) {
        SCOPED_TRACE(testing::Message() << "op " << code << " on " << name_of(type) << ", trial " << trial);
        const Layout layout = any_layout();
        const SharedField one = make(type, layout), other = make(type, layout);
        Numbers a = scramble(*one), b = scramble(*other);
        const Box box = any_box(layout);
        const int component = draw(-1, layout.components() - 1);
        const bool packed = draw(0, 1) == 0;
        const double value = has_mark ? kReadMark : op == BulkOp::Fill ? any_number(type) : 0;

        Counterpart counterpart =
            packed ? Counterpart::packed(other->data()) : Counterpart::alike(other->region(box, component));
        if (op == BulkOp::Fill) counterpart = {};
        one->space().apply(op, one->region(box, component), counterpart, Scalar::of_float(type, value));
        int64_t next = 0;
        for (const int64_t element : elements_of(layout, box, component))
          apply_plainly(op, a[element], b[packed ? next++ : element], value);
        ASSERT_EQ(values(one), a);
        ASSERT_EQ(values(other), b);
      }
    }
  }
}

TEST_P(Storage, DiffersSeesOneElementIfItIsInTheRegion) {
  int found = 0;
  constexpr int kTrials = 220;
  for (int trial = 0; trial < kTrials; ++trial) {
    SCOPED_TRACE(trial);
    const Type type = kTypes[trial % kTypes.size()];
    const Layout layout = any_layout();
    const SharedField one = make(type, layout), other = make(type, layout), packed = make(type, layout);
    const Box box = any_box(layout);
    const int component = draw(-1, layout.components() - 1);
    const std::vector<int64_t> elements = elements_of(layout, box, component);
    const int changed = draw(0, static_cast<int>(layout.elements()) - 1);
    const bool inside = std::ranges::count(elements, changed) != 0;
    found += inside ? 1 : 0;
    const Region region = one->region(box, component);

    // Minus zero differs only in its bits.
    Numbers numbers(layout.elements());
    numbers[changed] = is_float(type) ? -0.0 : 1;
    put(*one, numbers);
    ASSERT_EQ(one->space().differs(region, {}), inside);

    numbers = scramble(*other);
    Numbers run;
    for (const int64_t element : elements) run.push_back(numbers[element]);
    put(*packed, run);
    numbers[changed] = numbers[changed] == 1 ? 0 : 1;
    put(*one, numbers);
    ASSERT_EQ(one->space().differs(region, Counterpart::alike(other->region(box, component))), inside);
    ASSERT_EQ(one->space().differs(region, Counterpart::packed(packed->data())), inside);
  }
  EXPECT_GT(found, kTrials / 5);
  EXPECT_LT(found, kTrials * 4 / 5);
}

TEST_P(Storage, CopiesAreInTheOrderOfTheIndices) {
  const SharedField columns =
      make(Type::F64, {std::array<int64_t, 2>{2, 3}, std::array<int64_t, 2>{}, std::array{1, 0}, 2});
  EXPECT_EQ(values(columns), Numbers(12));
  Numbers dense(12);
  std::iota(dense.begin(), dense.end(), 0);
  columns->copy_in(reinterpret_cast<const std::byte*>(dense.data()));
  EXPECT_THAT(values(columns), ElementsAre(0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11));
  columns->write(1, 1, real(-7));
  EXPECT_EQ(columns->read(2, 1).as_double(Type::F64), 3);
  Numbers second(6);
  columns->copy_out(reinterpret_cast<std::byte*>(second.data()), 1);
  EXPECT_THAT(second, ElementsAre(1, 3, 5, -7, 9, 11));
}

TEST_P(Storage, ASnapshotRestoresWhatWasFirstSavedAnyNumberOfTimes) {
  for (int trial = 0; trial < 30; ++trial) {
    SCOPED_TRACE(trial);
    const SharedField target = make(trial % 2 == 0 ? Type::F32 : Type::I16, any_layout());
    const Numbers start = scramble(*target);
    Numbers model = start;
    std::array<Snapshot, 2> halves;
    for (Snapshot& half : halves) {
      for (int count = draw(1, 6); count > 0; --count) {
        const Box box = any_box(target->layout());
        half.save(*target, box);
        overwrite(*target, box, model);
      }
      ASSERT_EQ(values(target), model);
    }
    halves[0].absorb(std::move(halves[1]));
    Snapshot end;
    end.save_cells_of(halves[0]);
    for (int round = 0; round < 2; ++round) {
      halves[0].restore();
      ASSERT_EQ(values(target), start);
      end.restore();
      ASSERT_EQ(values(target), model);
    }
  }
}

TEST_P(Storage, ASnapshotNeverMuchOutgrowsItsField) {
  const SharedField target = field("target", {500});
  Snapshot snapshot;
  snapshot.save(*target, Box::of_cell(target->layout(), 0));
  const size_t one_cell = snapshot.bytes();
  EXPECT_LT(one_cell, target->bytes() / 10);
  snapshot.save(*target, Box::of_cell(target->layout(), 0));
  EXPECT_EQ(snapshot.bytes(), one_cell);
  for (int cell = 0; cell < 500; ++cell) {
    snapshot.save(*target, Box::of_cell(target->layout(), cell));
    ASSERT_LE(snapshot.bytes(), target->bytes() + one_cell);
  }
}

TEST_P(Storage, SnapshotsAreEqualIfTheyHaveTheSameCellsAndBits) {
  const SharedField target = field("target", {100});
  const auto take = [&](int64_t cell) {
    Snapshot snapshot;
    snapshot.save(*target, Box::of_cell(target->layout(), cell));
    return snapshot;
  };
  const Snapshot first = take(3);
  set(target, 4, 1);
  EXPECT_TRUE(take(3) == first);
  EXPECT_FALSE(take(5) == first);
  set(target, 3, 1);
  EXPECT_FALSE(take(3) == first);
}

TEST_P(Storage, AnUndoLogVisitsAnyMomentWhateverOrderItsEntriesCameIn) {
  constexpr int kMoments = 10;
  for (int trial = 0; trial < 20; ++trial) {
    SCOPED_TRACE(trial);
    const SharedField target = make(trial % 2 == 0 ? Type::F64 : Type::I16, any_layout());
    Numbers model = scramble(*target);
    std::vector<Numbers> history = {model};
    UndoLog log(nullptr);
    size_t bytes = 0;
    std::vector<std::pair<int, std::shared_ptr<SavedCells>>> late;
    for (int moment = 0; moment < kMoments; ++moment) {
      const std::array boxes = {any_box(target->layout()), any_box(target->layout())};
      const bool is_late = draw(0, 2) == 0;
      if (is_late) bytes += late.emplace_back(moment, std::make_shared<SavedBoxes>(*target, boxes)).second->bytes();
      for (const Box& box : boxes) {
        if (!is_late) log.save(moment, *target, box);
        if (!is_late) bytes += UndoLog::cost(*target, box);
        overwrite(*target, box, model);
      }
      history.push_back(model);
    }
    std::ranges::shuffle(late, random);
    for (const auto& [moment, cells] : late) log.add(moment, cells);
    EXPECT_EQ(log.bytes(), bytes);
    for (const int moment : {draw(0, kMoments), draw(0, kMoments), 0, draw(0, kMoments), draw(0, kMoments), kMoments}) {
      log.seek(moment);
      ASSERT_EQ(values(target), history[moment]) << "at moment " << moment;
    }
  }
}

}  // namespace
}  // namespace pullback::runtime
