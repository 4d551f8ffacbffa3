// What the vector kernel needs of AVX2, with FMA and F16C.
#include <immintrin.h>

#include "cpu/rounding_kernel.h"
#include "cpu/vector_kernel.h"

namespace probe::cpu {
namespace {

using Vec = __m256i;

template <class Bits>
struct Avx2Lanes;

template <>
struct Avx2Lanes<uint16_t> {
  static Vec Splat(uint16_t x) { return _mm256_set1_epi16(static_cast<short>(x)); }
  static Vec Add(Vec a, Vec b) { return _mm256_add_epi16(a, b); }
  static Vec Sub(Vec a, Vec b) { return _mm256_sub_epi16(a, b); }
  static Vec Min(Vec a, Vec b) { return _mm256_min_epu16(a, b); }
  static Vec Max(Vec a, Vec b) { return _mm256_max_epu16(a, b); }
  template <int Count>
  static Vec ShiftRight(Vec a) {
    return _mm256_srli_epi16(a, Count);
  }
  static Vec CountAbove(Vec counts, Vec a, Vec b) { return Sub(counts, _mm256_cmpgt_epi16(a, b)); }
  static Vec KeepBelow(Vec a, Vec limit) { return a & _mm256_cmpgt_epi16(limit, a); }
};

template <>
struct Avx2Lanes<uint32_t> {
  static Vec Splat(uint32_t x) { return _mm256_set1_epi32(static_cast<int>(x)); }
  static Vec Add(Vec a, Vec b) { return _mm256_add_epi32(a, b); }
  static Vec Sub(Vec a, Vec b) { return _mm256_sub_epi32(a, b); }
  static Vec Min(Vec a, Vec b) { return _mm256_min_epu32(a, b); }
  static Vec Max(Vec a, Vec b) { return _mm256_max_epu32(a, b); }
  template <int Count>
  static Vec ShiftRight(Vec a) {
    return _mm256_srli_epi32(a, Count);
  }
  static Vec CountAbove(Vec counts, Vec a, Vec b) { return Sub(counts, _mm256_cmpgt_epi32(a, b)); }
  static Vec KeepBelow(Vec a, Vec limit) { return a & _mm256_cmpgt_epi32(limit, a); }
  template <int Count>
  static Vec ShiftLeft(Vec a) {
    return _mm256_slli_epi32(a, Count);
  }
};

struct Avx2 {
  using Vec = __m256i;
  using Floats = __m256;
  template <class Bits>
  using Lanes = Avx2Lanes<Bits>;
  static constexpr int kHalfBlock = 7680;  // 16-bit values in a block: all that BitCounter can take

  static Vec Load(const char* at) { return _mm256_loadu_si256(reinterpret_cast<const Vec*>(at)); }
  static Vec SplatByte(int x) { return _mm256_set1_epi8(static_cast<char>(x)); }
  static Vec Narrow32(Vec a, Vec b) { return _mm256_packus_epi32(a, b); }
  static Vec Narrow16(Vec a, Vec b) { return _mm256_packus_epi16(a, b); }
  static Floats MultiplyAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  template <int Half>
  static Floats WidenFloat16(Vec a) {
    return _mm256_cvtph_ps(_mm256_extracti128_si256(a, Half));
  }

  // A table of sixteen bytes; looking up an index whose top bit is set gives zero.
  static Vec Table(uint64_t low, uint64_t high) { return _mm256_set_epi64x(high, low, high, low); }
  static Vec LookUp(Vec table, Vec index) { return _mm256_shuffle_epi8(table, index); }
  static Vec NibbleIndex(Vec codes, Vec first) {
    return _mm256_adds_epu8(_mm256_sub_epi8(codes, first), SplatByte(0x70));
  }

  // A normal's code is its exponent field plus ten, and a subnormal's is its bit length. Both are
  // the largest of what the value's parts would give alone.
  static Vec Float16Codes(Vec a, Vec b) {
    const Vec low = Narrow16(a, b);  // saturates, where `high` outranks it anyway
    const Vec high = Narrow16(_mm256_srli_epi16(a, 8), _mm256_srli_epi16(b, 8));
    const Vec field = Narrow16(_mm256_srli_epi16(a, 10), _mm256_srli_epi16(b, 10));
    const Vec bits_0_to_3 = LookUp(Table(0x0303030302020100, 0x0404040404040404), low);
    const Vec bits_4_to_7 = LookUp(Table(0x0707070706060500, 0x0808080808080808),
                                   _mm256_srli_epi16(low, 4) & SplatByte(0x0f));
    const Vec bits_8_on = LookUp(Table(0x0a0900, 0), _mm256_min_epu8(high, SplatByte(2)));
    return _mm256_max_epu8(_mm256_max_epu8(bits_0_to_3, bits_4_to_7),
                           _mm256_add_epi8(bits_8_on, field));
  }

  static Vec CarrySave(Vec& sum, Vec a, Vec b) {
    const Vec odd = a ^ b, carry = (a & b) | (odd & sum);
    sum ^= odd;
    return carry;
  }

  template <class Op>
  static Vec FoldTo64(Vec v, Op op) {
    v = op(v, _mm256_permute2x128_si256(v, v, 1));
    return op(v, _mm256_bsrli_epi128(v, 8));
  }

  // Counts, for each of a byte's eight bits, how often it is set.
  class BitCounter {
   public:
    // A block gives at most fifteen carries, so two counts fit in a byte.
    PROBE_INLINE void AddCarry(Vec bits) { AddBits(carries_, bits); }

    PROBE_INLINE void Finish(const Vec* levels, int64_t* counts) const {
      Vec rest[4] = {};
      for (int k = 3; k >= 0; --k) {
        for (Vec& pair : rest) pair = _mm256_add_epi8(pair, pair);
        AddBits(rest, levels[k]);
      }
      const Vec low = SplatByte(0x0f);
      Vec totals[2] = {};  // four 16-bit counts in each 64-bit lane
      for (int bit = 0; bit < 4; ++bit) {
        const Vec sixteens = carries_[bit], ones = rest[bit];
        const Vec lower = _mm256_slli_epi16(sixteens & low, 4) | (ones & low);
        const Vec upper = (sixteens & ~low) | (_mm256_srli_epi16(ones, 4) & low);
        totals[0] |= _mm256_slli_epi64(_mm256_sad_epu8(lower, Vec{}), 16 * bit);
        totals[1] |= _mm256_slli_epi64(_mm256_sad_epu8(upper, Vec{}), 16 * bit);
      }
      for (int half = 0; half < 2; ++half) {
        const Vec sum = FoldTo64(totals[half], [](Vec a, Vec b) { return _mm256_add_epi16(a, b); });
        _mm256_storeu_si256(reinterpret_cast<Vec*>(counts + 4 * half),
                            _mm256_cvtepu16_epi64(_mm256_castsi256_si128(sum)));
      }
    }

   private:
    // Each byte of pairs[b] counts bit b in its low nibble, and bit b + 4 in its high one.
    static PROBE_INLINE void AddBits(Vec* pairs, Vec bits) {
      for (int bit = 0; bit < 4; ++bit) {
        pairs[bit] = _mm256_add_epi8(pairs[bit], _mm256_srli_epi16(bits, bit) & SplatByte(0x11));
      }
    }

    Vec carries_[4] = {};
  };
};

}  // namespace

void ScanAvx2(const Input& input, const Thresholds& thresholds, int64_t* record) {
  ScanVectors<Avx2>(input, thresholds, record);
}

Rounded RoundAvx2(const RoundingTask& task) { return rounding::RoundBlocks(task); }

}  // namespace probe::cpu
