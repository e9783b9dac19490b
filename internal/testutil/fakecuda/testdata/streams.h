// Streams, events and graphs. Work runs as late as it can: when something is queried.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <functional>

#include "memory.h"

// Returns false, having done nothing, if it must wait.
using Op = std::function<bool()>;
using Graph = std::vector<Op>;

struct Stream;

// A capture keeps its ops in issue order, which is one of the orders that its graph allows.
struct Capture {
  Stream* origin;
  int mode;
  Graph ops;
  std::set<Stream*> unjoined;
  bool invalid = false, ended = false;
  uint64_t id = begun++;

  static inline uint64_t begun = 0;
};

struct Stream {
  int gpu;
  std::deque<Op> ops;
  std::shared_ptr<Capture> capture;
  bool isDefault = false;

  bool capturing() const { return capture != nullptr && !capture->ended; }
};

struct Stamp {
  bool done = false;
  std::chrono::steady_clock::time_point time;
};

struct Event {
  int gpu;
  bool timed;
  std::shared_ptr<Stamp> stamp;
  std::shared_ptr<Capture> capture;
  Stream* capturedOn;
};

// Includes destroyed streams that still have work.
inline std::vector<Stream*> streams;

inline bool pump() {
  for (bool moved = true; moved;) {
    moved = false;
    for (Stream* stream : streams) {
      for (; !stream->ops.empty() && stream->ops.front()(); moved = true) stream->ops.pop_front();
    }
  }
  auto gone = std::partition(streams.begin(), streams.end(), [](Stream* stream) {
    return stream->isDefault || live.count(stream) == 1 || !stream->ops.empty();
  });
  std::for_each(gone, streams.end(), [](Stream* stream) { delete stream; });
  streams.erase(gone, streams.end());
  return std::all_of(streams.begin(), streams.end(), [](Stream* stream) { return stream->ops.empty(); });
}

// Replaces the handle of a default stream with the stream, which belongs to the GPU, and for 2 also to the
// thread. Unlike the real ones, these wait for no other stream. It returns whether the stream is alive.
inline bool resolve(Stream*& stream, int gpu) {
  static Stream* legacy[kMaxGpus];
  static thread_local Stream* perThread[kMaxGpus];
  const auto handle = reinterpret_cast<uintptr_t>(stream);
  if (handle > 2) return live.count(stream) == 1;
  Stream*& known = handle == 2 ? perThread[gpu] : legacy[gpu];
  if (known == nullptr) streams.push_back(known = new Stream{gpu, {}, nullptr, true});
  return stream = known, true;
}

// A call on a stream of the current context.
struct StreamCall : Call {
  explicit StreamCall(Stream*& stream) { REQUIRE(resolve(stream, gpu) && stream->gpu == gpu); }
};

inline int enqueue(Stream* stream, Op op) {
  if (!stream->capturing()) return stream->ops.push_back(op), kOk;
  stream->capture->ops.push_back(op);
  if (stream != stream->capture->origin) stream->capture->unjoined.insert(stream);
  return stream->capture->invalid ? kCaptureInvalidated : kOk;
}

inline int invalidate(Capture& capture, int status) {
  capture.invalid = true;
  return status;
}

API cuStreamCreate(Stream** stream, unsigned flags) {
  Call call;
  REQUIRE(flags == 1);
  MAY_FAIL(call.gpu);
  streams.push_back(*stream = track(new Stream{call.gpu, {}, nullptr}));
  return kOk;
}

API cuStreamDestroy_v2(Stream* stream) {
  StreamCall call(stream);
  REQUIRE(!stream->capturing());
  live.erase(stream);
  return kOk;
}

API cuStreamGetCtx(Stream* stream, Context** context) {
  Call call;
  REQUIRE(resolve(stream, call.gpu));
  return *context = &primary[stream->gpu], kOk;
}

API cuStreamQuery(Stream* stream) {
  StreamCall call(stream);
  UnsafeCall unsafe;
  if (stream->capturing()) return invalidate(*stream->capture, kCaptureUnsupported);
  pump();
  return stream->ops.empty() ? kOk : kNotReady;
}

API cuMemcpyAsync(Address to, Address from, size_t bytes, Stream* stream) {
  StreamCall call(stream);
  if (refusesWork(call.gpu)) return kDeviceUnavailable;
  MAY_FAIL(call.gpu);
  return enqueue(
      stream, [=, gpu = call.gpu] { return memcpy(reach(gpu, to, bytes), reach(gpu, from, bytes), bytes); });
}

API cuEventCreate(Event** event, unsigned flags) {
  Call call;
  REQUIRE(flags == 0 || flags == 2);
  *event = track(new Event{call.gpu, flags == 0, nullptr, nullptr, nullptr});
  return kOk;
}

API cuEventDestroy_v2(Event* event) { return Call(), destroy(event), kOk; }

API cuEventRecord(Event* event, Stream* stream) {
  StreamCall call(stream);
  REQUIRE(live.count(event) == 1 && event->gpu == call.gpu);
  event->capture = stream->capturing() ? stream->capture : nullptr;
  event->capturedOn = stream;
  if (event->capture) return kOk;
  event->stamp = std::make_shared<Stamp>();
  return enqueue(stream, [stamp = event->stamp] {
    *stamp = {true, std::chrono::steady_clock::now()};
    return true;
  });
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
  StreamCall call(stream);
  REQUIRE(live.count(event) == 1 && flags == 0);
  if (event->capture) {
    REQUIRE(!event->capture->ended && (!stream->capturing() || stream->capture == event->capture));
    stream->capture = event->capture;
    if (stream == event->capture->origin) event->capture->unjoined.erase(event->capturedOn);
    return kOk;
  }
  if (!event->stamp) return kOk;
  if (stream->capturing()) return invalidate(*stream->capture, kCaptureIsolation);
  return enqueue(stream, [stamp = event->stamp] { return stamp->done; });
}

API cuEventQuery(Event* event) {
  UnsafeCall call;
  REQUIRE(live.count(event) == 1);
  if (event->capture) return invalidate(*event->capture, kCapturedEvent);
  pump();
  return !event->stamp || event->stamp->done ? kOk : kNotReady;
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  UnsafeCall call;
  for (Event* event : {start, end}) REQUIRE(event->timed && event->stamp && event->stamp->done);
  *milliseconds = std::chrono::duration<float, std::milli>(end->stamp->time - start->stamp->time).count();
  return kOk;
}

API cuStreamIsCapturing(Stream* stream, int* status) {
  Call call;
  REQUIRE(resolve(stream, call.gpu));
  *status = !stream->capturing() ? 0 : stream->capture->invalid ? 2 : 1;
  return kOk;
}

API cuStreamGetCaptureInfo_v3(Stream* stream, int* status, uint64_t* id, void* graph, void* nodes,
                              void* edges, size_t* count) {
  Call call;
  REQUIRE(resolve(stream, call.gpu) && !graph && !nodes && !edges && !count);
  *status = !stream->capturing() ? 0 : stream->capture->invalid ? 2 : 1;
  *id = *status == 1 ? stream->capture->id : 0xbad;
  return kOk;
}

API cuStreamWaitValue64_v2(Stream* stream, Address word, uint64_t value, unsigned flags) {
  StreamCall call(stream);
  REQUIRE(flags == 0 && word % 8 == 0);
  return enqueue(stream, [=, gpu = call.gpu] {
    return static_cast<int64_t>(*static_cast<volatile uint64_t*>(reach(gpu, word, 8)) - value) >= 0;
  });
}

API cuStreamBeginCapture_v2(Stream* stream, int mode) {
  StreamCall call(stream);
  REQUIRE(!stream->capturing());
  stream->capture = std::make_shared<Capture>(Capture{stream, mode, {}, {}});
  globalCaptures += mode == kGlobalCapture;
  return kOk;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
  StreamCall call(stream);
  REQUIRE(stream->capturing());
  Capture& capture = *stream->capture;
  if (capture.origin != stream) return invalidate(capture, kCaptureUnmatched);
  capture.ended = true;
  globalCaptures -= capture.mode == kGlobalCapture;
  if (capture.invalid) return kCaptureInvalidated;
  if (!capture.unjoined.empty()) return kCaptureUnjoined;
  *graph = track(new Graph(capture.ops));
  return kOk;
}

API cuGraphGetNodes(Graph* graph, void*, size_t* count) { return Call(), *count = graph->size(), kOk; }
API cuGraphDestroy(Graph* graph) { return Call(), destroy(graph), kOk; }
API cuGraphExecDestroy(Graph* graph) { return Call(), destroy(graph), kOk; }

API cuGraphInstantiateWithFlags(Graph** exec, Graph* graph, uint64_t) {
  UnsafeCall call;
  REQUIRE(live.count(graph) == 1);
  *exec = track(new Graph(*graph));
  return kOk;
}

API cuGraphLaunch(Graph* exec, Stream* stream) {
  StreamCall call(stream);
  REQUIRE(live.count(exec) == 1);
  if (stream->capturing()) return invalidate(*stream->capture, kCaptureUnsupported);
  for (const Op& op : *exec) enqueue(stream, op);
  return kOk;
}
