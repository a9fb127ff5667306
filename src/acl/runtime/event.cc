// An event points at its latest record. A wait holds the record and not the event, so recording the event again, or
// destroying it, does not disturb waits that are already queued.
#include <chrono>
#include <future>
#include <mutex>

#include "acl/acl_rt.h"
#include "acl/runtime/context.h"
#include "acl/runtime/status.h"

using namespace pullback::acl;

namespace {

using Clock = std::chrono::steady_clock;

struct Record {
  std::shared_future<Clock::time_point> reached;  ///< Not valid() if the event was never recorded.
  VectorClock work;
};

// A program that is told no may rely on it.
bool is_pending(const Record& record) {
  if (record.reached.valid() && record.reached.wait_for(Clock::duration::zero()) != std::future_status::ready) {
    return true;
  }
  note_finished(record.work);
  return false;
}

class Event {
 public:
  static constexpr HandleKind kKind = HandleKind::Event;

  Record record() {
    const std::scoped_lock lock(mutex_);
    return record_;
  }
  void set_record(Record record) {
    const std::scoped_lock lock(mutex_);
    record_ = std::move(record);
  }

 private:
  std::mutex mutex_;
  Record record_;
};

aclError create_event(const char* call, aclrtEvent* event) {
  return runtime_query(call, event, "event", [] {
    current_context();
    return add_handle(std::make_shared<Event>());
  });
}

Clock::time_point time_of(aclrtEvent event, std::string_view name) {
  const Record record = find<Event>(event, name)->record();
  if (!record.reached.valid()) refuse(ACL_ERROR_RT_INTERNAL_ERROR, "{} was never recorded", name);
  if (is_pending(record)) {
    refuse(ACL_ERROR_RT_EVENT_TIMESTAMP_INVALID, "the stream has not reached {} yet; synchronise first", name);
  }
  return record.reached.get();
}

}  // namespace

aclError aclrtCreateEvent(aclrtEvent* event) { return create_event(__func__, event); }

// The flags let an NPU save on events that only time or only order. Here every event does both.
aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t /*flag*/) { return create_event(__func__, event); }

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t /*flag*/) { return create_event(__func__, event); }

aclError aclrtDestroyEvent(aclrtEvent event) {
  return runtime_call(__func__, [&] { take<Event>(event, "event"); });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream) {
  const char* call = __func__;
  return runtime_call(call, [&] {
    const auto found = find<Event>(event, "event");
    const auto reached = std::make_shared<std::promise<Clock::time_point>>();
    const auto queue = find_stream(stream);
    Record record = {reached->get_future(), queue->queued_work()};
    queue->submit({.call = call, .run = [reached] { reached->set_value(Clock::now()); }, .survives_halt = true});
    found->set_record(std::move(record));
  });
}

aclError aclrtResetEvent(aclrtEvent event, aclrtStream stream) {
  return runtime_call(__func__, [&] {
    const auto found = find<Event>(event, "event");
    find_stream(stream);
    found->set_record({});
  });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
  return runtime_call(__func__, [&] {
    const Record record = find<Event>(event, "event")->record();
    require_able_to_wait();
    if (record.reached.valid()) record.reached.wait();
    note_finished(record.work);
  });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  return runtime_query(__func__, status, "status", [&] {
    const bool pending = is_pending(find<Event>(event, "event")->record());
    return pending ? ACL_EVENT_RECORDED_STATUS_NOT_READY : ACL_EVENT_RECORDED_STATUS_COMPLETE;
  });
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event) {
  const char* call = __func__;
  return runtime_call(call, [&] {
    const Record record = find<Event>(event, "event")->record();
    const auto found = find_stream(stream);
    if (!record.reached.valid()) return;
    found->submit(
        {.call = call, .run = [reached = record.reached] { reached.wait(); }, .effects = {.waits_for = record.work}});
  });
}

aclError aclrtEventElapsedTime(float* ms, aclrtEvent startEvent, aclrtEvent endEvent) {
  return runtime_query(__func__, ms, "ms", [&] {
    require_pointer(Api::Runtime, endEvent, "endEvent");
    const Clock::time_point start = time_of(startEvent, "startEvent");
    return std::chrono::duration<float, std::milli>(time_of(endEvent, "endEvent") - start).count();
  });
}
