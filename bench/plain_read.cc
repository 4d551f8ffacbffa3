// A plain vector read: the least time that any one-pass kernel can take.
#include <cstddef>
#include <cstdint>
#include <cstring>

extern "C" uint64_t PlainRead(const char* data, size_t bytes) {
  using Line = uint64_t __attribute__((vector_size(64)));
  Line sums[4] = {};
  for (size_t at = 0; at + sizeof(sums) <= bytes; at += sizeof(sums)) {
    for (int i = 0; i < 4; ++i) {
      Line line;
      std::memcpy(&line, data + at + i * sizeof(Line), sizeof(Line));
      sums[i] += line;
    }
  }
  const Line sum = sums[0] + sums[1] + sums[2] + sums[3];
  uint64_t total = 0;
  for (int i = 0; i < 8; ++i) total += sum[i];
  return total;
}
