#include "ring/site.h"

#include <random>
#include <stdexcept>
#include <unordered_map>

#include "ring/peaks.h"

#ifdef PROBE_WITH_CUDA
#include "cuda/scan.h"
#endif

namespace probe::ring {
namespace {

struct Entry {
  std::shared_ptr<Ring> ring;
  Layout layout;
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<int64_t, Entry> entries;
  std::vector<int64_t> given_back;
  int64_t fleeting = 0;
  std::mt19937_64 random{std::random_device()() * 0x9e3779b97f4a7c15 + std::random_device()()};
};
// Never destroyed: a framework's threads can still be running steps while the process exits.
Registry& registry = *new Registry;

constexpr int64_t kFirstLastingId = int64_t{1} << 62;

Entry Find(int64_t id) {
  const std::lock_guard lock(registry.mutex);
  const auto found = registry.entries.find(id);
  return found == registry.entries.end() ? Entry{} : found->second;
}

Call CallOf(const Layout& layout, std::vector<Input> operands, const double* padding) {
  const int64_t extra = static_cast<int64_t>(operands.size()) - layout.tensors;
  const bool is_gated = extra == 1 && operands.back().dtype == DType::kFloat64;
  if (layout.ends_step ? extra != 2 || layout.run < 0 : extra != 0 && !is_gated) {
    throw std::invalid_argument("the op's operands do not fit its site");
  }
  Call call{{}, layout.first_tag, layout.run, layout.ends_step, layout.follows_end};
  if (layout.ends_step) {
    call.loss = operands[layout.tensors];
    call.loss_scale = operands[layout.tensors + 1];
  } else if (is_gated) {
    call.enabled = static_cast<const int64_t*>(operands.back().data);
  }
  call.padding = padding;
  operands.resize(layout.tensors);
  call.tensors = std::move(operands);
  return call;
}

void Keep(int64_t site, std::vector<Input> updated, Keeping what, float* kept,
          const Executor& executor) {
  if (const Entry entry = Find(site); entry.ring) {
    try {
      const Call call{std::move(updated), 0, entry.layout.run, false, entry.layout.follows_end};
      entry.ring->Keep(call, what, kept, executor);
    } catch (const std::exception& error) {
      entry.ring->Complain(error.what());
    }
  }
}

}  // namespace

Site::Site(std::shared_ptr<Ring> ring, const Layout& layout, bool is_fleeting) {
  const std::lock_guard lock(registry.mutex);
  if (!is_fleeting) {
    id_ = kFirstLastingId | registry.random() >> 2;
  } else if (registry.given_back.empty()) {
    id_ = ++registry.fleeting;
  } else {
    id_ = registry.given_back.back();
    registry.given_back.pop_back();
  }
  registry.entries[id_] = {std::move(ring), layout};
}

Site::Site(std::shared_ptr<Ring> ring, const Layout& layout, int64_t id) : id_(id) {
  const std::lock_guard lock(registry.mutex);
  if (id < kFirstLastingId || !registry.entries.emplace(id, Entry{ring, layout}).second) {
    throw std::invalid_argument("the site's number is not free");
  }
}

Site::~Site() {
  const Entry last_use = Find(id_);  // so that the ring is not destroyed under the lock
  const std::lock_guard lock(registry.mutex);
  registry.entries.erase(id_);
  if (id_ < kFirstLastingId) registry.given_back.push_back(id_);
}

void Site::SetRun(int run) {
  const std::lock_guard lock(registry.mutex);
  registry.entries.at(id_).layout.run = run;
}

void Record(int64_t site, std::vector<Input> operands, const double* padding,
            const Executor& executor) {
  if (const Entry entry = Find(site); entry.ring) {
    try {
      entry.ring->Append(CallOf(entry.layout, std::move(operands), padding), executor);
      return;
    } catch (const std::exception& error) {
      entry.ring->Complain(error.what());
    }
  }
#ifdef PROBE_WITH_CUDA
  // XLA refuses a call that adds nothing to the CUDA graph that it is capturing.
  if (executor.is_gpu) cuda::LaunchNothing(executor.stream);
#endif
}

std::string Measure(int64_t site, const std::vector<Input>& operands, const double* padding,
                    size_t tensors, double* peaks, const Executor& executor) try {
  if (tensors > operands.size()) return "the op has too few operands";
  if (const Entry entry = Find(site); entry.ring) {
    try {
      Call call = CallOf(entry.layout, operands, padding);
      call.peaks = peaks;
      if (entry.ring->Append(call, executor)) return "";
    } catch (const std::exception& error) {
      entry.ring->Complain(error.what());
    }
  }
  FindPeaks({operands.begin(), operands.begin() + tensors}, peaks, executor);
  return "";
} catch (const std::exception& error) {
  return error.what();
}

void KeepBefore(int64_t site, std::vector<Input> updated, float* kept, const Executor& executor) {
  Keep(site, std::move(updated), Keeping::kCopy, kept, executor);
}

void RecordAfter(int64_t site, const std::vector<Input>& variables, size_t updated, float* kept,
                 const Executor& executor) {
  std::vector<Input> tensors(variables.begin(), variables.begin() + updated);
  Keep(site, tensors, Keeping::kChange, kept, executor);
  for (Input& change : tensors) {
    change.data = kept;
    kept += KeptValues(change.size);
  }
  tensors.insert(tensors.end(), variables.begin(), variables.end());
  Record(site, std::move(tensors), nullptr, executor);
}

int PartOf(int64_t site) { return Find(site).layout.part; }

void Complain(int64_t site, const std::string& reason) {
  if (const Entry entry = Find(site); entry.ring) entry.ring->Complain(reason);
}

}  // namespace probe::ring
