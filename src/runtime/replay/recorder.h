#pragma once

#include <map>
#include <set>

#include "runtime/replay/script.h"
#include "runtime/replay/uses.h"

namespace pullback::runtime {

/// Writes down what is asked of a session as a series of scripts, one for each deferred tape of a chain.
class Recorder final : public Observer {
 public:
  /// It must be made before the first tape begins, and finished after the last has ended.
  Recorder(Session& session, Uses& uses);
  ~Recorder() override { finish(); }

  /// From now on scripts may be played on other values, and they are given the values of arrays. So it notes all that
  /// the host sees, and takes no branch for granted.
  void expect_variation();
  /// Custom calls that begin while this is set are none in forward mode alone.
  bool passes_tangents = false;
  /// The host has made use of the value of a tracked number.
  void note_look(const NumberPointer& number, double value);
  /// For what the session cannot see.
  void refuse_replay(const std::string& reason) { script_->no_replay = reason; }

  /// Ends the script and begins the next. Arrays must still have their memory.
  std::shared_ptr<Script> cut(ArrayCopies& copies);
  void finish();

 private:
  class Watch;
  /// What the script does to one field.
  struct Record {
    std::shared_ptr<FirstValues> first_values;
    Box whole;
    BoxSet touched;
    BoxSet written;
    // Whether one more read or write would tell nothing new.
    bool knows_reads = false;
    bool knows_writes = false;
  };

  void on_launch(const std::shared_ptr<Program>& program, std::span<const Scalar> arguments, bool is_step) override;
  void on_hand_reverse(const Program& program) override;
  void on_operation(const Operation& operation) override;
  void on_read(const HostRead& read) override;
  void on_results(std::span<const Scalar> results) override;
  void on_track(const HostRead& read, const NumberPointer& number) override;
  void on_numbers(const CallNumbers& numbers) override;
  void on_write(const HostWrite& write) override;
  void on_call(const CustomCall& call) override;
  void on_return() override;
  void on_correction() override;
  void on_corrected() override;
  void on_decision(const std::string& deed) override;
  void on_nest() override;

  bool listens() const;
  void give_up(std::string reason);
  bool meet(const Program& program);
  void note_task(Runnable& runnable, const Launch& launch);
  void note_borrowed(Field& field, const Box& box);
  void note_access(Record& record, const Box& box, bool reads, bool writes, bool fills) const;
  void note_hidden_value(const std::string& what);
  Record& record_of(Field& field);
  Script::Extras& extras();
  Script::Slot add_slot(const Number& number);
  Script::Slot slot_of(const NumberPointer& number);
  void add_read(const HostRead& read, Script::Slot slot);
  void add_port(Field& field, const Record& record, ArrayCopies& copies);

  Session& session_;
  Uses& uses_;
  const Mode* watch_;
  bool varies_ = false;
  std::string failure_;  ///< Why no script from now on can be played.
  std::shared_ptr<Script> script_ = std::make_shared<Script>();
  /// Of the fields whose values pass from script to script. Each script has its own of arrays and of constants.
  std::unordered_map<const Field*, std::shared_ptr<FirstValues>> first_values_;
  std::unordered_map<uint64_t, Script::Slot> slots_;  ///< By serial.
  std::map<std::pair<const std::byte*, Box>, CellCopy> last_borrowed_;

  // Of the open script.
  std::unordered_map<Field*, Record> records_;
  std::vector<Field*> order_;
  std::unordered_map<const Program*, bool> matters_;
  std::set<const Runnable*> never_strayed_;
  std::set<Script::Slot> imported_;
  bool has_partners_ = false;
  const CustomCall* call_ = nullptr;  ///< The one that is running.
  bool call_has_tangents_ = false;
  std::optional<size_t> correction_;  ///< The first action of the one that is running.
  Script::Launch* launch_ = nullptr;  ///< The latest, if it matters.
};

}  // namespace pullback::runtime
