#include "storage/packing.h"

#include <algorithm>
#include <utility>

namespace probe::storage {
namespace {

constexpr int kMaxVarintBytes = 10;
constexpr int kDroppedSquaresBits = 32;  // the rest keep a norm to six digits
constexpr uint64_t kMostSquares = INT64_MAX >> kDroppedSquaresBits;  // any with no sign
constexpr int64_t kMostValues = int64_t{1} << 48;  // so that sums of counts do not overflow
constexpr int kHasError = 256;                     // added to the first bin

char* PutVarint(char* out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) *out++ = static_cast<char>(value | 0x80);
  *out++ = static_cast<char>(value);
  return out;
}

bool EightZeros(const int64_t* at) {
  int64_t any = 0;
  for (int i = 0; i < 8; ++i) any |= at[i];
  return any == 0;
}

void Pack(int64_t position_delta, const int64_t* record, std::string& segment) {
  int first = 0, end = kBins;
  while (first < end && EightZeros(record + end - 8)) end -= 8;
  while (first < end && EightZeros(record + first)) first += 8;
  while (first < end && record[end - 1] == 0) --end;
  while (first < end && record[first] == 0) ++first;

  char bytes[(kRecordWidth + 2) * kMaxVarintBytes];
  char* out = PutVarint(bytes, position_delta);
  const bool has_error = first < end && record[kErrorSquares];
  out = PutVarint(out, first + has_error * kHasError);
  out = PutVarint(out, end - first);
  for (int bin = first; bin < end; ++bin) out = PutVarint(out, record[bin]);
  for (int field = kZeros; field < kMinKey; ++field) out = PutVarint(out, record[field]);
  if (first < end) {
    out = PutVarint(out, MinKey(record[kMinKey]));  // its own inverse
    out = PutVarint(out, record[kMaxKey]);
    for (int field = kSquares; field < kErrorSquares + has_error; ++field) {
      const uint64_t half = uint64_t{1} << (kDroppedSquaresBits - 1);
      out = PutVarint(out, std::min((record[field] + half) >> kDroppedSquaresBits, kMostSquares));
    }
  }
  segment.append(bytes, out - bytes);
}

class VarintReader {
 public:
  explicit VarintReader(std::string_view bytes)
      : at_(reinterpret_cast<const uint8_t*>(bytes.data())), end_(at_ + bytes.size()) {}
  bool done() const { return at_ == end_; }
  bool ok() const { return ok_; }

  // A number out of these bounds spoils the reader, and reads as 0.
  PROBE_INLINE int64_t Next(int64_t least, int64_t most) {
    const int64_t value = Read();
    if (__builtin_expect(least <= value && value <= most, true)) return value;
    ok_ = false;
    return 0;
  }

 private:
  // Negative if the number is cut short, or too long.
  PROBE_INLINE int64_t Read() {
    if (__builtin_expect(end_ - at_ >= 2, true)) {
      const int64_t low = at_[0], high = at_[1];
      if (low < 0x80) return at_ += 1, low;
      if (high < 0x80) return at_ += 2, (low & 0x7f) | high << 7;
    }
    int64_t value = 0;
    for (int shift = 0; shift < 63 && !done(); shift += 7) {
      const int64_t byte = *at_++;
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    return -1;
  }

  const uint8_t *at_, *end_;
  bool ok_ = true;
};

PROBE_INLINE void ReadRecord(VarintReader& reader, const SegmentBounds& bounds, int64_t position,
                             Columns& columns) {
  const int64_t head = reader.Next(0, kBins + (bounds.version >= 3) * kHasError);
  const int64_t has_error = head / kHasError, first = head % kHasError;
  const int64_t bins = reader.Next(has_error, kBins - first);
  int64_t record[kRecordWidth], size = 0;
  for (int64_t bin = 0; bin < bins; ++bin) size += record[bin] = reader.Next(0, kMostValues);
  int64_t unclassified = size;
  // A size that is already too large, or an empty outermost bin, leaves no room for `zeros`.
  if (bins && !(record[0] && record[bins - 1])) size = kMostValues + 1;
  for (int field = kZeros; field <= kInfs; ++field) {
    size += record[field] = reader.Next(0, kMostValues - size);
  }
  record[kSize] = size;
  for (int field = kOverflow; field <= kSubnormal; ++field) {
    unclassified -= record[field] = reader.Next(0, unclassified);
  }
  std::fill(record + kMinKey, record + kRecordWidth, 0);
  if (bins) {
    const int64_t smallest = reader.Next(1, bounds.infinity - 1);
    record[kMinKey] = MinKey(smallest);
    record[kMaxKey] = reader.Next(smallest, bounds.infinity - 1);
    for (int field = kSquares; bounds.version >= 2 && field < kErrorSquares + has_error; ++field) {
      record[field] = reader.Next(0, kMostSquares) << kDroppedSquaresBits;
    }
  }
  if (!reader.ok()) return;
  for (int field = kBins; field < kRecordWidth; ++field) {
    columns.at(field, position) = record[field];
  }
  columns.present[position] = true;
  columns.first_bin[position] = first;
  columns.bins[position] = bins;
  columns.counts.insert(columns.counts.end(), record, record + bins);
}

}  // namespace

void Packer::AddStep(int64_t position, const int64_t* records, const int64_t* series_numbers,
                     int64_t count) {
  for (int64_t i = 0; i < count; ++i, records += kRecordWidth) {
    const auto number = static_cast<size_t>(series_numbers[i]);
    if (number >= series_.size()) series_.resize(number + 1);
    Series& series = series_[number];
    if (!series.record) {
      series.record = records;
      continue;
    }
    if (series.merged.empty()) series.merged.assign(series.record, series.record + kRecordWidth);
    Merge(series.merged.data(), records);
  }
  for (int64_t i = 0; i < count; ++i) {
    Series& series = series_[series_numbers[i]];
    const int64_t* record = std::exchange(series.record, nullptr);
    if (!record) continue;
    Pack(position - std::exchange(series.last_position, position),
         series.merged.empty() ? record : series.merged.data(), series.segment);
    series.merged.clear();
  }
}

std::vector<std::string> Packer::Take() {
  std::vector<std::string> segments;
  for (Series& series : series_) segments.push_back(std::move(series.segment));
  series_.clear();
  return segments;
}

bool Unpack(std::string_view segment, const SegmentBounds& bounds, Columns& columns) {
  VarintReader reader(segment);
  int64_t position = bounds.first_position;
  for (int64_t least_delta = 0; reader.ok() && !reader.done(); least_delta = 1) {
    position += reader.Next(least_delta, bounds.end_position - 1 - position);
    ReadRecord(reader, bounds, position, columns);
  }
  return reader.ok();
}

void AddCounts(const int64_t* __restrict counts, int64_t first_bin, int bins,
               int64_t* __restrict histogram) {
  if (0 <= first_bin && first_bin + bins <= kBins) {
    for (int i = 0; i < bins; ++i) histogram[first_bin + i] += counts[i];
    return;
  }
  for (int i = 0; i < bins; ++i) {
    histogram[std::clamp<int64_t>(first_bin + i, 0, kBins - 1)] += counts[i];
  }
}

}  // namespace probe::storage
