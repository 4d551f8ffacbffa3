#include "storage/packing.h"

#include <algorithm>
#include <utility>

namespace probe::storage {
namespace {

constexpr int kMaxVarintBytes = 10;
constexpr int kDroppedSquaresBits = 32;  // the rest keep a norm to six digits
constexpr uint64_t kMostSquares = INT64_MAX >> kDroppedSquaresBits;  // any with no sign
constexpr int64_t kMostValues = int64_t{1} << 48;  // so that sums of counts do not overflow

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
  out = PutVarint(out, first);
  out = PutVarint(out, end - first);
  for (int bin = first; bin < end; ++bin) out = PutVarint(out, record[bin]);
  for (int field = kZeros; field < kMinKey; ++field) out = PutVarint(out, record[field]);
  if (first < end) {
    out = PutVarint(out, MinKey(record[kMinKey]));  // its own inverse
    out = PutVarint(out, record[kMaxKey]);
    for (int field = kSquares; field < kRecordWidth; ++field) {
      const uint64_t half = uint64_t{1} << (kDroppedSquaresBits - 1);
      out = PutVarint(out, std::min((record[field] + half) >> kDroppedSquaresBits, kMostSquares));
    }
  }
  segment.append(bytes, out - bytes);
}

class VarintReader {
 public:
  explicit VarintReader(std::string_view bytes) : rest_(bytes) {}
  bool done() const { return rest_.empty(); }
  bool ok() const { return ok_; }

  // A number out of these bounds spoils the reader, and reads as 0.
  int64_t Next(int64_t least, int64_t most) {
    int64_t value = 0;
    for (int shift = 0; shift < 63 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<unsigned char>(rest_.front());
      rest_.remove_prefix(1);
      value |= int64_t{byte & 0x7f} << shift;
      if (byte >= 0x80) continue;
      if (value < least || value > most) break;
      return value;
    }
    ok_ = false;
    return 0;
  }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

void ReadRecord(VarintReader& reader, const SegmentBounds& bounds, int64_t* record) {
  const int64_t first = reader.Next(0, kBins), end = first + reader.Next(0, kBins - first);
  int64_t& size = record[kSize];
  for (int64_t bin = first; bin < end; ++bin) {
    const bool is_outermost = bin == first || bin == end - 1;
    size += record[bin] = reader.Next(is_outermost, kMostValues - size);
  }
  int64_t unclassified = size;
  for (int field = kZeros; field <= kInfs; ++field) {
    size += record[field] = reader.Next(0, kMostValues - size);
  }
  for (int field = kOverflow; field <= kSubnormal; ++field) {
    unclassified -= record[field] = reader.Next(0, unclassified);
  }
  if (first == end) return;
  const int64_t smallest = reader.Next(1, bounds.infinity - 1);
  record[kMinKey] = MinKey(smallest);
  record[kMaxKey] = reader.Next(smallest, bounds.infinity - 1);
  for (int field = kSquares; bounds.version >= 2 && field < kRecordWidth; ++field) {
    record[field] = reader.Next(0, kMostSquares) << kDroppedSquaresBits;
  }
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

bool Unpack(std::string_view segment, const SegmentBounds& bounds, std::vector<int64_t>& positions,
            std::vector<int64_t>& records) {
  VarintReader reader(segment);
  int64_t position = bounds.first_position;
  for (int64_t least_delta = 0; !reader.done(); least_delta = 1) {
    position += reader.Next(least_delta, bounds.end_position - 1 - position);
    int64_t record[kRecordWidth] = {};
    ReadRecord(reader, bounds, record);
    if (!reader.ok()) return false;
    positions.push_back(position);
    records.insert(records.end(), record, record + kRecordWidth);
  }
  return true;
}

}  // namespace probe::storage
