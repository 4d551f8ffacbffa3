// Drives the native core on buffers of exactly the right size, for the sanitizers to watch.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <thread>

#include "core/classify.h"
#include "cpu/scan.h"
#include "storage/packing.h"

namespace {

using namespace probe;

std::mt19937_64 random_bits(0);

void Require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

template <class F>
Thresholds RandomThresholds() {
  const uint64_t first = 1 + random_bits() % (F::kInfinity / 2);
  const uint64_t second = first + random_bits() % (F::kInfinity / 4);
  return {first, second, second + random_bits() % (F::kInfinity - second + 1)};
}

std::vector<int64_t> Scan(const std::vector<Input>& inputs, const Limits& limits, int threads,
                          cpu::Kernel kernel) {
  std::vector<int64_t> records(inputs.size() * kRecordWidth);
  std::vector<std::thread> helpers;
  const auto start = [&](std::function<void()> task) { helpers.emplace_back(std::move(task)); };
  cpu::Scan(inputs, limits, records.data(), {threads, start}, kernel);
  for (std::thread& helper : helpers) helper.join();
  return records;
}

// Sums of squares depend on their order, and are stored rounded.
bool Agree(const std::vector<int64_t>& a, const std::vector<int64_t>& b) {
  for (size_t i = 0; i < a.size(); ++i) {
    const double x = BitCast<double>(a[i]), y = BitCast<double>(b.at(i));
    if (i % kRecordWidth < kSquares ? a[i] != b[i] : !(std::abs(x - y) <= 1e-4 * x)) return false;
  }
  return a.size() == b.size();
}

void CheckPacking(const std::vector<int64_t>& records) {
  storage::Packer packer;
  for (size_t at = 0; at < records.size(); at += kRecordWidth) {
    const int64_t series = 0;
    packer.AddStep(at, &records[at], &series, 1);
  }
  std::string segment = packer.Take().at(0);
  std::vector<int64_t> positions, unpacked;
  Require(storage::Unpack(segment, 2, 0, positions, unpacked) && Agree(unpacked, records),
          "round trip");
  for (int i = 0; i < 20; ++i) {
    segment[random_bits() % segment.size()] = static_cast<char>(random_bits());
    storage::Unpack(segment.substr(0, random_bits() % segment.size()), 2, 0, positions, unpacked);
  }
}

}  // namespace

int main() {
  int tensors = 0;
  for (int round = 0; round < 12; ++round) {
    const Limits limits = {{RandomThresholds<Float16>(), RandomThresholds<BFloat16>(),
                            RandomThresholds<Float32>(), RandomThresholds<Float64>()}};
    std::vector<std::unique_ptr<char[]>> buffers;
    std::vector<Input> inputs;
    for (int i = 0; i < 60; ++i, ++tensors) {
      const auto dtype = static_cast<DType>(random_bits() % kDTypes);
      const size_t size = random_bits() % (i == 30 ? 1'500'000 : i % 2 ? 10'000 : 70);
      const size_t offset = random_bits() % 64, bytes = offset + size * BytesPerValue(dtype);
      char* data = buffers.emplace_back(new char[bytes]).get();
      const uint64_t mask = i % 3 ? 0xff : random_bits();
      for (size_t at = 0; at < bytes; ++at) data[at] = static_cast<char>(random_bits() & mask);
      inputs.push_back({data + offset, static_cast<int64_t>(size), dtype});
    }
    const std::vector<int64_t> expected = Scan(inputs, limits, 1, cpu::ScanPortable);
    for (const cpu::InstructionSet& set : cpu::SupportedInstructionSets()) {
      Require(Agree(Scan(inputs, limits, 3, set.kernel), expected), set.name);
    }
    CheckPacking(expected);
  }
  std::printf("%d tensors agree\n", tensors);
}
