// Streams and events.
#include <chrono>

#include "driver/driver.h"

using namespace pullback::simulator;

namespace {

int64_t nanoseconds_now() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

}  // namespace

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return in_context([&](Context& context, Call&) {
    require(stream != nullptr && flags <= CU_STREAM_NON_BLOCKING);
    *stream = context.streams.add(std::make_shared<Stream>(Stream{.blocking = flags == 0}));
    if (flags == CU_STREAM_NON_BLOCKING) ++context.non_blocking_streams;
  });
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return in_context([&](Context& context, Call&) {
    if (!context.streams.at(stream)->blocking) --context.non_blocking_streams;
    context.streams.remove(stream);
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return in_context([&](Context& context, Call& call) {
    require(call.poll(context.queue.ends_of(context.stream(stream))), CUDA_ERROR_NOT_READY);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&](Context& context, Call& call) { call.wait(context.queue.ends_of(context.stream(stream))); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return in_context([&](Context& context, Call&) {
    require(flags == 0);
    const std::shared_ptr<Stream>& waiting = context.stream(stream);
    const Mark& mark = context.events.at(event).mark;
    if (!mark.reached()) context.queue.add(waiting, {}, {mark});
  });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return in_context([&](Context& context, Call&) {
    require(event != nullptr && flags < 4);
    *event = context.events.add({.timed = (flags & CU_EVENT_DISABLE_TIMING) == 0});
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return in_context([&](Context& context, Call&) {
    Event& recorded = context.events.at(event);
    const auto time = std::make_shared<int64_t>();
    recorded.mark = context.queue.add(context.stream(stream), [time](int64_t&) {
      *time = nanoseconds_now();
      return true;
    });
    recorded.time = time;
  });
}

CUresult cuEventQuery(CUevent event) {
  return in_context(
      [&](Context& context, Call& call) { require(call.poll({context.events.at(event).mark}), CUDA_ERROR_NOT_READY); });
}

CUresult cuEventSynchronize(CUevent event) {
  return in_context([&](Context& context, Call& call) { call.wait({context.events.at(event).mark}); });
}

CUresult cuEventDestroy_v2(CUevent event) {
  return in_context([&](Context& context, Call&) { context.events.remove(event); });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return in_context([&](Context& context, Call&) {
    const Event& first = context.events.at(start);
    const Event& last = context.events.at(end);
    require(first.timed && last.timed && first.time && last.time, CUDA_ERROR_INVALID_HANDLE);
    require(first.mark.reached() && last.mark.reached(), CUDA_ERROR_NOT_READY);
    out(milliseconds) = static_cast<float>(*last.time - *first.time) / 1e6F;
  });
}
