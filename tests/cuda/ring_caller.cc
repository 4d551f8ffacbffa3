// Lets ring_scenarios.py call a site as the op and the XLA handler do, with neither framework.
#include "ring/site.h"

extern "C" void RecordOnStream(int64_t site, const probe::Input* operands, int count,
                               const double* padding, void* stream) {
  probe::ring::Record(site, {operands, operands + count}, padding, {true, stream, {}});
}
