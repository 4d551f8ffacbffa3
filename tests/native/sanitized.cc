// Drives the native core on buffers of exactly the right size, for the sanitizers to watch.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <random>
#include <thread>

#include "core/classify.h"
#include "cpu/scan.h"
#include "storage/packing.h"

namespace {

using namespace probe;

constexpr cpu::Kernel kPortable = {cpu::ScanPortable, cpu::RoundPortable};
constexpr SmallFloat kE2M1 = {1, 0, 6}, kE4M3 = {3, -6, 448};
constexpr Scaling kScalings[] = {{ScaleRule::kTensorLargest, 32, kE4M3, kE4M3},
                                 {ScaleRule::kPowerAbove, 32, kE4M3, kE4M3},
                                 {ScaleRule::kTwoLevels, 16, kE2M1, kE4M3}};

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

std::vector<int64_t> Scan(const std::vector<Input>& inputs, const Target& limits, int threads,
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

// Whatever a reader accepts must be a record that a scan could have given.
bool IsPossible(const int64_t* record, int64_t infinity) {
  const int64_t binned = std::accumulate(record, record + kBins, int64_t{0});
  const int64_t smallest = binned ? MinKey(record[kMinKey]) : 0;
  return std::all_of(record, record + kRecordWidth, [](int64_t field) { return field >= 0; }) &&
         record[kSize] == binned + record[kZeros] + record[kNans] + record[kInfs] &&
         record[kOverflow] + record[kUnderflow] + record[kSubnormal] <= binned &&
         (smallest > 0) == (binned > 0) && smallest <= record[kMaxKey] &&
         record[kMaxKey] < infinity;
}

std::string Mutated(std::string bytes) {
  for (int edits = 1 + random_bits() % 3; edits && !bytes.empty(); --edits) {
    const size_t at = random_bits() % bytes.size(), length = 1 + random_bits() % 10;
    switch (random_bits() % 5) {
      case 0:
        bytes[at] = static_cast<char>(random_bits());
        break;
      case 1:
        bytes[at] ^= 1 << random_bits() % 8;
        break;
      case 2:
        bytes.insert(at, length, '\xff');  // makes a number huge
        break;
      case 3:
        bytes.erase(at, length);
        break;
      default:
        bytes.resize(at);
    }
  }
  return bytes;
}

std::vector<int64_t> RecordsIn(storage::Columns& columns) {
  std::vector<int64_t> records;
  const int64_t* counts = columns.counts.data();
  for (int64_t step = 0; step < columns.steps; counts += columns.bins[step++]) {
    if (!columns.present[step]) continue;
    int64_t record[kRecordWidth] = {};
    storage::AddCounts(counts, columns.first_bin[step], columns.bins[step], record);
    for (int field = kBins; field < kRecordWidth; ++field) record[field] = columns.at(field, step);
    records.insert(records.end(), record, record + kRecordWidth);
  }
  return records;
}

void CheckPacking(const std::vector<int64_t>& records) {
  const int64_t steps = records.size() / kRecordWidth, series = 0;
  const storage::SegmentBounds bounds{3, 100, 100 + steps, Float64::kInfinity};
  storage::Packer packer;
  for (int64_t i = 0; i < steps; ++i) packer.AddStep(i, &records[i * kRecordWidth], &series, 1);
  storage::Columns whole(bounds.end_position);
  Require(storage::Unpack(packer.Take().at(0), bounds, whole), "unpacking");
  Require(Agree(RecordsIn(whole), records), "round trip");

  int accepted = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    for (int i = 0; i < 2; ++i) {
      packer.AddStep(i, &records[random_bits() % steps * kRecordWidth], &series, 1);
    }
    const std::string mutated = Mutated(packer.Take().at(0));
    const std::vector<char> exact(mutated.begin(), mutated.end());
    storage::Columns columns(bounds.end_position);
    accepted += storage::Unpack({exact.data(), exact.size()}, bounds, columns);
    const auto present = columns.present.begin();
    Require(!std::count(present, present + bounds.first_position, true), "a position");
    const std::vector<int64_t> unpacked = RecordsIn(columns);
    for (size_t at = 0; at < unpacked.size(); at += kRecordWidth) {
      Require(IsPossible(&unpacked[at], bounds.infinity), "a possible record");
    }
  }
  Require(0 < accepted && accepted < 1000, "the fuzz reaches both outcomes");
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
    const std::vector<int64_t> expected = Scan(inputs, limits, 1, kPortable);
    for (const cpu::InstructionSet& set : cpu::SupportedInstructionSets()) {
      Require(Agree(Scan(inputs, limits, 3, set.kernel), expected), set.name);
    }
    CheckPacking(expected);

    // The squared errors of float64's random bits would not be finite.
    inputs.erase(std::remove_if(inputs.begin(), inputs.end(),
                                [](const Input& input) {
                                  return input.dtype == DType::kFloat64 || input.size > 500'000;
                                }),
                 inputs.end());
    for (Input& input : inputs) {
      input.row = random_bits() % 100;
      input.size -= input.row ? input.size % input.row : 0;
    }
    const Target scaled(kNoLimits, kScalings[round % 3]);
    const std::vector<int64_t> rounded = Scan(inputs, scaled, 1, kPortable);
    for (const cpu::InstructionSet& set : cpu::SupportedInstructionSets()) {
      Require(Agree(Scan(inputs, scaled, 3, set.kernel), rounded), set.name);
    }
    CheckPacking(rounded);
  }
  std::printf("%d tensors agree\n", tensors);
}
