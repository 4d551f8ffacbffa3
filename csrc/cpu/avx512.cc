// What the vector kernel needs of AVX-512, with the byte instructions of Ice Lake and Zen 4.
#include <immintrin.h>

#include "cpu/rounding_kernel.h"
#include "cpu/vector_kernel.h"

namespace probe::cpu {
namespace {

using Vec = __m512i;

struct ByteTable {
  alignas(Vec) unsigned char bytes[sizeof(Vec)];

  template <class Entry>
  constexpr explicit ByteTable(Entry entry) : bytes() {
    for (int i = 0; i < 64; ++i) bytes[i] = static_cast<unsigned char>(entry(i));
  }
  Vec Load() const { return _mm512_load_si512(bytes); }
};

constexpr int BitLength(int x) { return x ? 1 + BitLength(x >> 1) : 0; }

template <class Bits>
struct Avx512Lanes;

template <>
struct Avx512Lanes<uint16_t> {
  static Vec Splat(uint16_t x) { return _mm512_set1_epi16(static_cast<short>(x)); }
  static Vec Add(Vec a, Vec b) { return _mm512_add_epi16(a, b); }
  static Vec Sub(Vec a, Vec b) { return _mm512_sub_epi16(a, b); }
  static Vec Min(Vec a, Vec b) { return _mm512_min_epu16(a, b); }
  static Vec Max(Vec a, Vec b) { return _mm512_max_epu16(a, b); }
  template <int Count>
  static Vec ShiftRight(Vec a) {
    return _mm512_srli_epi16(a, Count);
  }
  static Vec CountAbove(Vec counts, Vec a, Vec b) {
    return _mm512_mask_add_epi16(counts, _mm512_cmpgt_epi16_mask(a, b), counts, Splat(1));
  }
  static Vec KeepBelow(Vec a, Vec limit) {
    return _mm512_maskz_mov_epi16(_mm512_cmpgt_epi16_mask(limit, a), a);
  }
};

template <>
struct Avx512Lanes<uint32_t> {
  static Vec Splat(uint32_t x) { return _mm512_set1_epi32(static_cast<int>(x)); }
  static Vec Add(Vec a, Vec b) { return _mm512_add_epi32(a, b); }
  static Vec Sub(Vec a, Vec b) { return _mm512_sub_epi32(a, b); }
  static Vec Min(Vec a, Vec b) { return _mm512_min_epu32(a, b); }
  static Vec Max(Vec a, Vec b) { return _mm512_max_epu32(a, b); }
  template <int Count>
  static Vec ShiftRight(Vec a) {
    return _mm512_srli_epi32(a, Count);
  }
  static Vec CountAbove(Vec counts, Vec a, Vec b) {
    return _mm512_mask_add_epi32(counts, _mm512_cmpgt_epi32_mask(a, b), counts, Splat(1));
  }
  static Vec KeepBelow(Vec a, Vec limit) {
    return _mm512_maskz_mov_epi32(_mm512_cmpgt_epi32_mask(limit, a), a);
  }
  template <int Count>
  static Vec ShiftLeft(Vec a) {
    return _mm512_slli_epi32(a, Count);
  }
};

struct Avx512 {
  using Vec = __m512i;
  using Floats = __m512;
  template <class Bits>
  using Lanes = Avx512Lanes<Bits>;
  static constexpr int kHalfBlock = 4096;  // 16-bit values in a block

  static Vec Load(const char* at) { return _mm512_loadu_si512(at); }
  static Vec SplatByte(int x) { return _mm512_set1_epi8(static_cast<char>(x)); }
  static Vec Narrow32(Vec a, Vec b) { return _mm512_packus_epi32(a, b); }
  static Vec Narrow16(Vec a, Vec b) { return _mm512_packus_epi16(a, b); }
  static Floats MultiplyAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  template <int Half>
  static Floats WidenFloat16(Vec a) {
    return _mm512_cvtph_ps(_mm512_extracti64x4_epi64(a, Half));
  }

  // A table of sixteen bytes; looking up an index whose top bit is set gives zero.
  static Vec Table(uint64_t low, uint64_t high) { return _mm512_set4_epi64(high, low, high, low); }
  static Vec LookUp(Vec table, Vec index) { return _mm512_shuffle_epi8(table, index); }
  static Vec NibbleIndex(Vec codes, Vec first) {
    return _mm512_adds_epu8(_mm512_sub_epi8(codes, first), SplatByte(0x70));
  }

  // A normal's code is its exponent field plus ten, and a subnormal's is its bit length. Both are
  // the largest of what the value's parts would give alone.
  static Vec Float16Codes(Vec a, Vec b) {
    static constexpr ByteTable kOddBytes([](int i) { return 2 * i + 1; });
    static constexpr ByteTable kEvenBytes([](int i) { return 2 * i; });
    static constexpr ByteTable kBits0To5([](int i) { return BitLength(i); });
    static constexpr ByteTable kBits2To7([](int i) { return BitLength(i << 2); });
    static constexpr ByteTable kBits8To13(
        [](int i) { return i < 4 ? BitLength(i << 8) : i / 4 + 10; });
    static constexpr ByteTable kWithBit14([](int i) { return (i + 64) / 4 + 10; });
    const Vec low = _mm512_permutex2var_epi8(a, kEvenBytes.Load(), b);
    const Vec high = _mm512_permutex2var_epi8(a, kOddBytes.Load(), b);
    const Vec from_low =
        _mm512_max_epu8(_mm512_permutexvar_epi8(low, kBits0To5.Load()),
                        _mm512_permutexvar_epi8(_mm512_srli_epi16(low, 2), kBits2To7.Load()));
    return _mm512_max_epu8(from_low,
                           _mm512_permutex2var_epi8(kBits8To13.Load(), high, kWithBit14.Load()));
  }

  static Vec CarrySave(Vec& sum, Vec a, Vec b) {
    // The carry is worked out from the new sum, so that neither instruction needs a copy.
    constexpr int kOdd = 0x96, kCarryGivenSum = 0xb2;
    sum = _mm512_ternarylogic_epi32(sum, a, b, kOdd);
    return _mm512_ternarylogic_epi32(a, sum, b, kCarryGivenSum);
  }

  template <class Op>
  static Vec FoldTo64(Vec v, Op op) {
    v = op(v, _mm512_shuffle_i64x2(v, v, 0x4e));
    v = op(v, _mm512_shuffle_i64x2(v, v, 0xb1));
    return op(v, _mm512_bsrli_epi128(v, 8));
  }

  // Counts, for each of a byte's eight bits, how often it is set.
  class BitCounter {
   public:
    PROBE_INLINE void AddCarry(Vec bits) { carries_ = _mm512_add_epi8(carries_, Count(bits)); }

    PROBE_INLINE void Finish(const Vec* levels, int64_t* counts) const {
      Vec rest = Count(levels[3]);
      for (int k = 2; k >= 0; --k) {
        rest = _mm512_add_epi8(_mm512_add_epi8(rest, rest), Count(levels[k]));
      }
      _mm512_storeu_si512(counts, _mm512_slli_epi64(Gather(carries_), 4) + Gather(rest));
    }

   private:
    // Byte b of each 64-bit lane: how many of the lane's bytes have bit b set.
    static Vec Count(Vec bits) {
      const Vec identity = _mm512_set1_epi64(static_cast<int64_t>(0x8040201008040201));
      return _mm512_popcnt_epi8(_mm512_gf2p8affine_epi64_epi8(identity, bits, 0));
    }
    // Lane b: the sum of every lane's byte b.
    static Vec Gather(Vec counts) {
      static constexpr ByteTable kTranspose([](int i) { return i % 8 * 8 + i / 8; });
      return _mm512_sad_epu8(_mm512_permutexvar_epi8(kTranspose.Load(), counts), Vec{});
    }

    Vec carries_ = {};
  };
};

}  // namespace

void ScanAvx512(const Input& input, const Thresholds& thresholds, int64_t* record) {
  ScanVectors<Avx512>(input, thresholds, record);
}

Rounded RoundAvx512(const RoundingTask& task) { return rounding::RoundBlocks(task); }

}  // namespace probe::cpu
