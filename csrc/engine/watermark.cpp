#include "engine/watermark.hpp"

#include <algorithm>
#include <cmath>
#include <compare>

#include "common/errors.hpp"
#include "engine/task_graph.hpp"

namespace shardwright {
namespace {

enum class Turn { finishing, instant, starting };

struct Moment {
    Seconds time;
    Turn turn;
    Index task;
    bool frees;
    Index change;

    auto operator<=>(const Moment&) const = default;
};

}  // namespace

Watermark watermark(const MemoryChanges& changes, std::span<const Seconds> start,
                    std::span<const Seconds> finish, Index devices) {
    const std::size_t count = changes.task.size();
    if (changes.device.size() != count || changes.bytes.size() != count || count > max_edges) {
        reject("task, device and bytes must have one entry per change, at most ", max_edges);
    }
    if (start.size() != finish.size()) reject("start and finish must have one entry per task");
    if (devices < 0 || devices > max_resources) {
        reject("devices is ", devices, "; it must be from 0 to ", max_resources);
    }

    std::vector<Moment> moments;
    moments.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
        const Index task = changes.task[i], device = changes.device[i];
        if (task < 0 || task >= std::ssize(start))
            reject("task[", i, "] is ", task, ": no such task");
        if (device < 0 || device >= devices)
            reject("device[", i, "] is ", device, ": no such device");
        if (!std::isfinite(changes.bytes[i])) reject("bytes[", i, "] must be finite");
        if (!(start[task] <= finish[task])) reject("task ", task, " must start before it finishes");
        const bool frees = changes.bytes[i] < 0;
        const Turn turn = start[task] == finish[task] ? Turn::instant
                          : frees                     ? Turn::finishing
                                                      : Turn::starting;
        moments.push_back({frees ? finish[task] : start[task], turn, task, frees, Index(i)});
    }
    std::sort(moments.begin(), moments.end());

    Watermark mark;
    mark.peak.resize(devices);
    std::vector<Bytes> held(devices);
    for (const Moment& moment : moments) {
        const Index device = changes.device[moment.change];
        held[device] += changes.bytes[moment.change];
        mark.peak[device] = std::max(mark.peak[device], held[device]);
        mark.order.push_back(moment.change);
        mark.time.push_back(moment.time);
        mark.level.push_back(held[device]);
    }
    return mark;
}

}  // namespace shardwright
