#include "cpu/dispatch.h"

#include <cstdlib>
#include <cstring>

namespace probe::cpu {

const std::vector<InstructionSet>& SupportedInstructionSets() {
  // Never freed: a training thread may still be scanning while the process exits.
  static const auto* supported = [] {
    auto* sets = new std::vector<InstructionSet>;
#ifdef PROBE_WITH_X86
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi") &&
        __builtin_cpu_supports("avx512bitalg") && __builtin_cpu_supports("gfni")) {
      sets->push_back({"avx512", {ScanAvx512, RoundAvx512}});
    }
    // Every processor with AVX2 and FMA has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      sets->push_back({"avx2", {ScanAvx2, RoundAvx2}});
    }
#endif
    sets->push_back({"portable", {ScanPortable, RoundPortable}});
    return sets;
  }();
  return *supported;
}

const InstructionSet& ActiveInstructionSet() {
  static const InstructionSet* active = [] {
    const char* wanted = std::getenv("PROBE_CPU");
    for (const InstructionSet& set : SupportedInstructionSets()) {
      if (wanted && std::strcmp(wanted, set.name) == 0) return &set;
    }
    return &SupportedInstructionSets().front();
  }();
  return *active;
}

}  // namespace probe::cpu
