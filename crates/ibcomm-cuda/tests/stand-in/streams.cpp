// Streams and events. Work runs as late, and as far out of step, as CUDA's rules allow.

#include <algorithm>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "driver.h"

using namespace stand_in;
using Clock = std::chrono::steady_clock;

namespace {

// The point at which a stream has finished so many steps.
struct Position {
    std::shared_ptr<CUstream_st> stream;
    uint64_t steps;
    bool reached() const;
};

struct Step {
    std::function<void()> work;
    std::vector<Position> after;
    Clock::time_point due;
    bool on_host;
};

}  // namespace

struct CUstream_st {
    CUcontext context = nullptr;
    bool non_blocking = false;
    bool is_default = false;
    bool destroyed = false;
    bool capturing = false;
    bool captures_globally = false;
    bool capture_is_spoilt = false;
    bool in_callback = false;
    uint64_t queued = 0;
    uint64_t finished = 0;
    std::deque<Step> steps;
};

struct CUevent_st {
    bool timed;
    CUcontext context;
    Position position;
    std::shared_ptr<Clock::time_point> time;
};

namespace {

using Stream = std::shared_ptr<CUstream_st>;

bool Position::reached() const { return !stream || stream->finished >= steps; }

// Never destroyed, since its thread runs until the process ends.
struct Scheduler {
    std::vector<Stream> streams;
    std::map<CUevent, std::unique_ptr<CUevent_st>> events;
    std::condition_variable work_arrived;
    std::condition_variable work_finished;
    std::mt19937_64 random{setting("SEED", 1)};
    uint64_t longest_delay = setting("DELAY_US", 300);

    Scheduler() { std::thread([this] { run(); }).detach(); }

    void finish(const Stream& stream) {
        ++stream->finished;
        work_finished.notify_all();
    }

    void start(const Stream& stream) {
        Step step = std::move(stream->steps.front());
        stream->steps.pop_front();
        if (!step.on_host) {
            if (step.work) step.work();
            return finish(stream);
        }
        stream->in_callback = true;
        std::thread([this, stream, work = std::move(step.work)] {
            work();
            LOCKED;
            stream->in_callback = false;
            finish(stream);
            work_arrived.notify_one();
        }).detach();
    }

    void run() {
        // A GPU takes no notice of the floating-point mode of the thread that started it.
        std::fesetenv(FE_DFL_ENV);
        for (LOCKED;;) {
            std::vector<Stream> ready;
            const auto now = Clock::now();
            auto wake = now + std::chrono::hours(1);
            for (const Stream& stream : streams) {
                if (stream->steps.empty() || stream->in_callback) continue;
                const Step& next = stream->steps.front();
                const auto reached = [](const Position& position) { return position.reached(); };
                if (!std::all_of(next.after.begin(), next.after.end(), reached)) continue;
                if (next.due <= now) ready.push_back(stream);
                wake = std::min(wake, next.due);
            }
            if (ready.empty()) {
                work_arrived.wait_until(lock, wake);
            } else {
                start(ready[random() % ready.size()]);
                // Lets callers see the state between any two steps.
                lock.unlock();
                std::this_thread::yield();
                lock.lock();
            }
        }
    }
};

Scheduler& scheduler() {
    static auto& scheduler = *new Scheduler;
    return scheduler;
}

Stream create(CUcontext context) {
    auto& streams = scheduler().streams;
    const auto gone = [](const Stream& s) { return s->destroyed && s->finished == s->queued; };
    streams.erase(std::remove_if(streams.begin(), streams.end(), gone), streams.end());
    streams.push_back(std::make_shared<CUstream_st>());
    streams.back()->context = context;
    return streams.back();
}

Stream find(const char* call, CUstream handle) {
    const bool is_default = !handle || handle == CU_STREAM_LEGACY;
    const CUcontext context = is_default ? current(call) : nullptr;
    for (const Stream& stream : scheduler().streams) {
        if (is_default ? stream->is_default && stream->context == context
                       : stream.get() == handle && !stream->destroyed) {
            if (!stream->context->references) fatal("%s on a stream whose context is gone", call);
            return stream;
        }
    }
    if (!is_default) fatal("%s on a stream that does not exist", call);
    const Stream stream = create(context);
    stream->is_default = true;
    return stream;
}

CUevent_st& find(const char* call, CUevent event) {
    if (!scheduler().events.count(event)) fatal("%s on an event that does not exist", call);
    return *event;
}

Position push(const char* call, const Stream& stream, Step step) {
    if (stream->capturing) fatal("%s on a stream that is being captured", call);
    // The default stream and the blocking streams of its context wait for each other.
    for (const Stream& other : scheduler().streams) {
        const bool joined = other->context == stream->context && !other->non_blocking &&
                            !stream->non_blocking && other->is_default != stream->is_default;
        if (joined && other->finished < other->queued) step.after.push_back({other, other->queued});
    }
    const auto delay = scheduler().random() % (scheduler().longest_delay + 1);
    step.due = Clock::now() + std::chrono::microseconds(delay);
    stream->steps.push_back(std::move(step));
    scheduler().work_arrived.notify_one();
    return {stream, ++stream->queued};
}

void await(Lock& lock, Position position) {
    scheduler().work_finished.wait(lock, [&] { return position.reached(); });
}

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// Whether a capture forbids this thread to wait or to query. If so, that capture fails too.
bool spoils_a_capture() {
    bool spoils = false;
    for (const Stream& stream : scheduler().streams) {
        if (stream->captures_globally && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
            spoils = stream->capture_is_spoilt = true;
        }
    }
    return spoils;
}

// A caller that spins on a query must not starve the thread that does the work.
CUresult poll(Lock& lock, bool ready) {
    if (ready) return CUDA_SUCCESS;
    lock.unlock();
    std::this_thread::yield();
    return CUDA_ERROR_NOT_READY;
}

}  // namespace

namespace stand_in {

CUcontext context_of(const char* call, CUstream stream) { return find(call, stream)->context; }

bool is_non_blocking(const char* call, CUstream stream) { return find(call, stream)->non_blocking; }

void enqueue(const char* call, CUstream handle, std::function<void()> work) {
    const Stream stream = find(call, handle);
    if (stream->context != current(call)) fatal("%s on a stream of another context", call);
    push(call, stream, {std::move(work), {}, {}, false});
}

void synchronize(Lock& lock, const char* call, CUstream handle) {
    const Stream stream = find(call, handle);
    await(lock, stream->is_default ? push(call, stream, {}) : Position{stream, stream->queued});
}

}  // namespace stand_in

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int) {
    FALLIBLE("cuStreamCreate", CUDA_ERROR_OUT_OF_MEMORY);
    count("streams");
    *handle = create(context).get();
    (*handle)->non_blocking = flags & CU_STREAM_NON_BLOCKING;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
    return cuStreamCreateWithPriority(handle, flags, 0);
}

CUresult cuStreamDestroy(CUstream stream) {
    LOCKED;
    find("cuStreamDestroy", stream)->destroyed = true;
    return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
    LOCKED;
    *context = context_of("cuStreamGetCtx", stream);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle) {
    LOCKED;
    const Stream stream = find("cuStreamQuery", handle);
    return poll(lock, stream->finished == stream->queued);
}

CUresult cuStreamSynchronize(CUstream stream) {
    LOCKED;
    if (spoils_a_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    // A real failure means that the context is dead, so nothing runs after one.
    synchronize(lock, "cuStreamSynchronize", stream);
    return must_fail("cuStreamSynchronize") ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    LOCKED;
    const CUcontext context = current("cuCtxSynchronize");
    count("device_synchronizations");
    for (const Stream& stream : std::vector<Stream>(scheduler().streams)) {
        if (stream->context == context) await(lock, {stream, stream->queued});
    }
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    LOCKED;
    const Stream stream = find("cuStreamBeginCapture", handle);
    stream->capturing = true;
    stream->captures_globally = mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    stream->capture_is_spoilt = false;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
    LOCKED;
    const Stream stream = find("cuStreamEndCapture", handle);
    stream->capturing = stream->captures_globally = false;
    *graph = nullptr;
    return stream->capture_is_spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
    LOCKED;
    const Stream stream = find("cuStreamIsCapturing", handle);
    for (const Stream& other : scheduler().streams) {
        const bool joined = stream->is_default && other->context == stream->context && !other->non_blocking;
        if (joined && other->capturing) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    }
    *status = stream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
    std::swap(*mode, capture_mode);
    return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
    LOCKED;
    const char* call = "cuLaunchHostFunc";
    push(call, find(call, stream), {[=] { function(data); }, {}, {}, true});
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    const char* call = "cuStreamWaitEvent";
    FALLIBLE(call, CUDA_ERROR_LAUNCH_FAILED);
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    push(call, find(call, stream), {nullptr, {find(call, event).position}, {}, false});
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    FALLIBLE("cuEventCreate", CUDA_ERROR_OUT_OF_MEMORY);
    count("events");
    *event = new CUevent_st{!(flags & CU_EVENT_DISABLE_TIMING), context, {}, {}};
    scheduler().events[*event].reset(*event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    LOCKED;
    if (!find("cuEventDestroy", event).context->references) fatal("an event outlived its context");
    scheduler().events.erase(event);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream) {
    const char* call = "cuEventRecord";
    FALLIBLE(call, CUDA_ERROR_LAUNCH_FAILED);
    CUevent_st& event = find(call, handle);
    if (event.context != context_of(call, stream)) return CUDA_ERROR_INVALID_HANDLE;
    const auto time = event.time = std::make_shared<Clock::time_point>();
    event.position = push(call, find(call, stream), {[=] { *time = Clock::now(); }, {}, {}, false});
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    LOCKED;
    if (spoils_a_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    const bool ready = find("cuEventQuery", event).position.reached();
    // Only queries that would succeed count, so that the Nth does not depend on timing.
    if (ready && must_fail("cuEventQuery")) return CUDA_ERROR_LAUNCH_FAILED;
    return poll(lock, ready);
}

CUresult cuEventSynchronize(CUevent event) {
    LOCKED;
    await(lock, find("cuEventSynchronize", event).position);
    return CUDA_SUCCESS;
}

// The version that cust calls.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    LOCKED;
    for (const CUevent event : {start, end}) {
        if (!find("cuEventElapsedTime", event).timed || !event->time) return CUDA_ERROR_INVALID_HANDLE;
        if (!event->position.reached()) return CUDA_ERROR_NOT_READY;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
    return CUDA_SUCCESS;
}
