// A plain vector read: the least time that any one-pass kernel can take.
#include <cstddef>
#include <cstdint>
#include <cstring>

// The processor's own width: a wider vector would be spilled, and flatter the kernel.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

extern "C" uint64_t PlainRead(const char* data, size_t bytes) {
  using Vector = uint64_t __attribute__((vector_size(kVectorBytes)));
  Vector sums[4] = {};
  for (size_t at = 0; at + sizeof(sums) <= bytes; at += sizeof(sums)) {
    for (int i = 0; i < 4; ++i) {
      Vector values;
      std::memcpy(&values, data + at + i * kVectorBytes, kVectorBytes);
      sums[i] += values;
    }
  }
  const Vector sum = sums[0] + sums[1] + sums[2] + sums[3];
  uint64_t total = 0;
  for (int i = 0; i < kVectorBytes / 8; ++i) total += sum[i];
  return total;
}
