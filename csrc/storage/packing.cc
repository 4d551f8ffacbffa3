#include "storage/packing.h"

#include <utility>

namespace probe::storage {
namespace {

constexpr int kMaxVarintBytes = 10;
constexpr int kDroppedSquaresBits = 32;  // the rest keep a norm to six digits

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
      // Rounded, and unsigned because the sign is never set.
      const uint64_t half = uint64_t{1} << (kDroppedSquaresBits - 1);
      out = PutVarint(out, (record[field] + half) >> kDroppedSquaresBits);
    }
  }
  segment.append(bytes, out - bytes);
}

class VarintReader {
 public:
  explicit VarintReader(std::string_view bytes) : rest_(bytes) {}
  bool done() const { return rest_.empty(); }
  bool ok() const { return ok_; }

  // Every stored number fits in 63 bits.
  int64_t Next() {
    int64_t value = 0;
    for (int shift = 0; shift < 63 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<unsigned char>(rest_.front());
      rest_.remove_prefix(1);
      value |= int64_t{byte & 0x7f} << shift;
      if (byte < 0x80) return value;
    }
    ok_ = false;
    return 0;
  }

 private:
  std::string_view rest_;
  bool ok_ = true;
};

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

bool Unpack(std::string_view segment, int version, int64_t first_position,
            std::vector<int64_t>& positions, std::vector<int64_t>& records) {
  VarintReader reader(segment);
  auto position = static_cast<uint64_t>(first_position);
  while (!reader.done()) {
    position += reader.Next();
    const int64_t first = reader.Next(), bins = reader.Next();
    if (first > kBins || bins > kBins - first) return false;
    int64_t record[kRecordWidth] = {};
    uint64_t size = 0;
    for (int64_t bin = first; bin < first + bins; ++bin) size += record[bin] = reader.Next();
    for (int field = kZeros; field <= kInfs; ++field) size += record[field] = reader.Next();
    for (int field = kOverflow; field < kMinKey; ++field) record[field] = reader.Next();
    record[kSize] = static_cast<int64_t>(size);
    if (bins) {
      record[kMinKey] = MinKey(reader.Next());
      record[kMaxKey] = reader.Next();
      for (int field = kSquares; version >= 2 && field < kRecordWidth; ++field) {
        record[field] = static_cast<uint64_t>(reader.Next()) << kDroppedSquaresBits;
      }
    }
    if (!reader.ok()) return false;
    positions.push_back(static_cast<int64_t>(position));
    records.insert(records.end(), record, record + kRecordWidth);
  }
  return true;
}

}  // namespace probe::storage
