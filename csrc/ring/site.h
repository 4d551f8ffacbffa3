// A place in a program that records. The op and the XLA handler hold only its number, so a graph
// that outlives its site, or is loaded in another process, touches no memory and does nothing.
#pragma once

#include <memory>

#include "ring/ring.h"

namespace probe::ring {

constexpr int64_t kNoSite = 0;

struct Layout {
  int first_tag, tensors, run;
  bool ends_step, follows_end;
  int part = 0;  // of a program that is split over devices
};

class Site {
 public:
  // TensorFlow keeps a kernel for each number that it has run eagerly. So a site that no graph will
  // hold should say that it `is_fleeting`, and then takes a number that others have given back.
  Site(std::shared_ptr<Ring> ring, const Layout& layout, bool is_fleeting);
  // With a number of the caller's, from 2^62 up. Throws if it is taken.
  Site(std::shared_ptr<Ring> ring, const Layout& layout, int64_t id);
  Site(const Site&) = delete;
  ~Site();

  int64_t id() const { return id_; }
  // For a tap that was traced before its run was known.
  void SetRun(int run);

 private:
  int64_t id_;
};

// Does what the site stands for, and never throws. `operands` are its tensors, and then the loss
// and the loss scale if it ends a step, or perhaps a float64 `enabled` if it does not.
void Record(int64_t site, std::vector<Input> operands, const double* padding,
            const Executor& executor);

// The same, and from the same scan the peak of the first `tensors` operands (core/peaks.h), whether
// or not the site exists and its ring is recording. Gives "", or why there is no peak.
std::string Measure(int64_t site, const std::vector<Input>& operands, const double* padding,
                    size_t tensors, double* peaks, const Executor& executor);

// These two measure an update (core/kept.h), and never throw. `variables` begin with the `updated`
// that were kept. The site's tensors are the changes of those, and then all the variables.
void KeepBefore(int64_t site, std::vector<Input> updated, float* kept, const Executor& executor);
void RecordAfter(int64_t site, const std::vector<Input>& variables, size_t updated, float* kept,
                 const Executor& executor);

// 0 if the site does not exist.
int PartOf(int64_t site);

void Complain(int64_t site, const std::string& reason);

}  // namespace probe::ring
