// Products with a quantized matrix, which never exists decoded outside the caches.
//
// A few rows meet each row of the matrix as it is decoded in registers. More rows are transposed,
// so that a vector holds one position of many, and meet a few decoded rows at a time.
#include <algorithm>
#include <memory>

#include "matrix_rows.h"
#include "parallel.h"

namespace te_overlay {
namespace {

inline Floats add_product(Floats sum, Floats a, Floats b) {
#if defined(__FMA__) || defined(__aarch64__)
  return fused_multiply_add(a, b, sum);
#else
  return sum + a * b;
#endif
}

// Uninitialised, and aligned for vectors.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : vectors_(new Ints[ceil_div(count * sizeof(T), sizeof(Ints))]) {}
  T* operator+(int64_t offset) const { return reinterpret_cast<T*>(vectors_.get()) + offset; }

 private:
  const std::unique_ptr<Ints[]> vectors_;
};

// A row of the input, padded with zeros, in the order in which the decoder gives its partner.
template <class To, class From>
void arrange_from(const Matmul& job, const From* from, To* to) {
  const auto widened = [](From bits) { return To(bits) << 8 * (sizeof(To) - sizeof(From)); };
  const int64_t length = job.input_length, padded = stepped_length(job);
  if (job.format.element != Format::kE2M1) {
    for (int64_t i = 0; i < length; ++i) to[i] = widened(from[i]);
    return std::fill(to + length, to + padded, 0);
  }
  constexpr int kStep = NibbleDecoder::kStep;
  for (int64_t at = 0; at < padded; at += kStep) {
    From step[kStep] = {};
    if (at < length) memcpy(step, from + at, at_most(length - at, kStep) * sizeof(From));
    _Pragma("GCC unroll 128") for (int i = 0; i < kStep; ++i) {
      to[at + i] = widened(step[NibbleDecoder::element_at(i)]);
    }
  }
}

template <class To>
void arrange(const Matmul& job, int64_t row, To* to) {
  if constexpr (sizeof(To) == 4) {
    const auto* values = static_cast<const uint32_t*>(job.input);
    if (!job.is_bfloat16) return arrange_from(job, values + row * job.input_length, to);
  }
  arrange_from(job, static_cast<const uint16_t*>(job.input) + row * job.input_length, to);
}

// A few rows

constexpr int kFewRows = kLanes == 16 ? 7 : 4;  // More would fill half a vector, and do better so.

// One step of one row of the input. Scaling the sum of four products spares three multiplications.
HOST_DEVICE void add_nibble_products(const NibbleDecoder& decoder, CodedRow row,
                                     const uint32_t* input, int64_t at, Floats* totals) {
  UNROLLED for (int index = 0; index < 8; index += 4) {
    Floats values[4];
    UNROLLED for (int i = 0; i < 4; i += 2) decoder.decode_unscaled(row, at, index + i, values + i);
    const uint32_t* x = input + at + index * kLanes;
    Floats sum = values[0] * load<Floats>(x);
    UNROLLED for (int i = 1; i < 4; ++i) {
      sum = add_product(sum, values[i], load<Floats>(x + i * kLanes));
    }
    totals[index / 4] = add_product(totals[index / 4], sum, decoder.factors(row, at, index));
  }
}

// Two rows of the matrix by `Rows` rows of the input. With none, each by itself.
template <Format Element, int Rows>
void sum_rows(const CodedRow (&matrix)[2], const uint32_t* input, int64_t length, int shift,
              float (&sums)[kFewRows][2]) {
  constexpr int kSums = Rows ? Rows : 1, kAhead = 2048;
  constexpr int kChains = std::max((kLanes == 8 ? 2 : 4) / kSums, 1);  // AVX2 has few registers.
  constexpr int kStep = Decoder<Element>::kStep, kBits = Element == Format::kE2M1 ? 4 : 8;
  const Decoder<Element> decoder(shift);
  Floats totals[kSums][2][kChains] = {};
  for (int64_t at = 0; at < length; at += kStep) {
    for (CodedRow row : matrix)
      __builtin_prefetch(row.codes + (at + 2 * length) * kBits / 8 + kAhead);
    if constexpr (Element == Format::kE2M1 && Rows == 1) {
      UNROLLED for (int c = 0; c < 2; ++c) {
        add_nibble_products(decoder, matrix[c], input, at, totals[0][c]);
      }
      continue;
    }
    UNROLLED for (int index = 0; index < kStep / kLanes; index += 2) {
      Floats weights[2][2];
      UNROLLED for (int c = 0; c < 2; ++c) decoder.decode(matrix[c], at, index, weights[c]);
      UNROLLED for (int i = index; i < index + 2; ++i) {
        UNROLLED for (int r = 0; r < kSums; ++r) {
          const Floats x = Rows ? load<Floats>(input + r * length + at + i * kLanes) : Floats{};
          UNROLLED for (int c = 0; c < 2; ++c) {
            Floats &total = totals[r][c][i % kChains], weight = weights[c][i % 2];
            total = add_product(total, weight, Rows ? x : weight);
          }
        }
      }
    }
  }
  UNROLLED for (int r = 0; r < kSums; ++r) {
    UNROLLED for (int c = 0; c < 2; ++c) {
      UNROLLED for (int i = 1; i < kChains; ++i) totals[r][c][0] += totals[r][c][i];
      sums[r][c] = sum_of_lanes(totals[r][c][0]);
    }
  }
}

void multiply_few(const Matmul& job, int64_t group, int64_t first, int rows) {
  const int64_t length = stepped_length(job);
  const Scratch<uint32_t> input(rows * length);
  for (int r = 0; r < rows && job.input; ++r) arrange(job, first + r, input + r * length);
  decltype(&sum_rows<Format::kE4M3, 1>) kernel;
  with_element_format(job.format.element, [&](auto element) {
    with_constant<0, 1, 2, 3, 4, 5, 6, 7>(job.input ? rows : 0, [&](auto count) {
      constexpr Format kElement = decltype(element)::value;
      if constexpr (count <= kFewRows && (count > 0 || is_fp8(kElement)))
        kernel = sum_rows<kElement, count>;
    });
  });
  parallel_for(ceil_div(job.columns, 2), length, [&](int64_t begin, int64_t end) {
    MatrixRows matrix(job);
    for (int64_t left = 2 * begin; left < 2 * end; left += 2) {
      const int columns = at_most(job.columns - left, 2);
      const int64_t row = group * job.columns + left;
      float sums[kFewRows][2];
      kernel({matrix(row, 0), matrix(row + columns - 1, 1)}, input + 0, length,
             __builtin_ctz(job.format.block), sums);
      for (int r = 0; r < rows; ++r) {
        for (int c = 0; c < columns; ++c) job.store(first + r, left + c, sums[r][c]);
      }
    }
  });
}

// More rows. A lane holds one float32, or two neighbouring bfloat16s.

struct Float32Lanes {
  using Element = uint32_t;

  static void store_two(Element* to, const Floats* two) {
    store(to, two[0]), store(to + kLanes, two[1]);
  }
  static Floats add(Floats sum, Ints a, Ints b) {
    return add_product(sum, as_float(a), as_float(b));
  }
};

#ifdef TE_OVERLAY_BFLOAT16_PRODUCTS
struct BFloat16Lanes {
  using Element = uint16_t;

  static void store_two(Element* to, const Floats* two) {
    store(to, to_bfloat16_pairs(two[0], two[1]));
  }
  static Floats add(Floats sum, Ints a, Ints b) { return add_products_of_pairs(sum, a, b); }
};
#else
using BFloat16Lanes = Float32Lanes;
#endif

// A band of the input's rows meets a strip of the matrix's in registers. A panel of strips is
// decoded once for a chunk of bands.
constexpr int kBandVectors = kLanes == 16 ? 4 : 2, kBand = kBandVectors * kLanes;
constexpr int kPanel = 48, kChunk = 512;

constexpr int strip_for(int vectors) { return 2 * vectors <= kBandVectors ? 12 : 6; }

template <class Kind, Format Element>
void decode_row(CodedRow row, int64_t length, int shift, typename Kind::Element* to) {
  const Decoder<Element> decoder(shift);
  for (int64_t at = 0; at < length; at += decoder.kStep) {
    UNROLLED for (int index = 0; index < decoder.kStep / kLanes; index += 2) {
      Floats two[2];
      decoder.decode(row, at, index, two);
      Kind::store_two(to + at + index * kLanes, two);
    }
  }
}

// Bytes that will soon be decoded.
struct Upcoming {
  const uint8_t* next;
  int64_t step;
};

// sums[c][r] = row c of the strip by row r of the band. `depth` counts lanes.
template <class Kind, int Vectors>
void multiply_strip(const Ints* band, const char* strip, int64_t stride, int64_t depth,
                    Upcoming upcoming, Floats (*sums)[kBandVectors]) {
  constexpr int kStrip = strip_for(Vectors), kUnroll = 4;
  Floats totals[kStrip][Vectors] = {};
  for (const char* end = strip + 4 * depth; strip < end; upcoming.next += upcoming.step) {
    UNROLLED for (int line = 0; line < kStrip; line += 4)
        __builtin_prefetch(upcoming.next + line * 16, 0, 2);
    UNROLLED for (int k = 0; k < kUnroll; ++k, strip += 4, band += Vectors) {
      UNROLLED for (int c = 0; c < kStrip; ++c) {
        const Ints weight = splat<Ints>(load<int32_t>(strip + c * stride));
        UNROLLED for (int v = 0; v < Vectors; ++v) {
          totals[c][v] = Kind::add(totals[c][v], band[v], weight);
        }
      }
    }
  }
  UNROLLED for (int c = 0; c < kStrip; ++c) {
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[c][v] = totals[c][v];
  }
}

template <class Kind>
class Product {
 public:
  Product(const Matmul& job, int64_t group, int64_t first, int64_t rows)
      : job_(job),
        first_row_(first),
        rows_(rows),
        first_column_(group * job.columns),
        length_(stepped_length(job)),
        depth_(length_ * sizeof(Element) / 4),
        stride_(length_ + kCacheLine / sizeof(Element)),  // So that rows share no cache set.
        bands_(ceil_div(rows, kLanes) * depth_) {}

  void run() const {
    parallel_for(ceil_div(rows_, kLanes), kLanes * length_, [&](int64_t begin, int64_t end) {
      const Scratch<Element> lines(kLanes * stride_);
      for (int64_t vector = begin; vector < end; ++vector) transpose_input(vector * kLanes, lines);
    });
    const int64_t across = ceil_div(job_.columns, kPanel);
    const int64_t cost = kPanel * length_ * ceil_div(at_most(rows_, kChunk), kLanes);
    const int64_t bands = ceil_div(rows_, kBand), chunks = ceil_div(rows_, kChunk);
    parallel_for(chunks * across, cost, [&](int64_t begin, int64_t end) {
      MatrixRows matrix(job_);
      const Scratch<Element> panel((rows_ > kBand ? kPanel : strip_for(1)) * stride_);
      for (int64_t i = begin; i < end; ++i) {
        const int64_t chunk = i / across, first = chunk * bands / chunks;
        for (int64_t band = first; band < (chunk + 1) * bands / chunks; ++band) {
          multiply_band(band * kBand, i % across * kPanel, panel,
                        band == first ? &matrix : nullptr);
        }
      }
    });
  }

 private:
  using Element = typename Kind::Element;

  int vectors_at(int64_t top) const { return ceil_div(at_most(rows_ - top, kBand), kLanes); }
  Ints* band_at(int64_t top) const { return bands_ + top / kLanes * depth_; }

  void transpose_input(int64_t row, const Scratch<Element>& lines) const {
    for (int r = 0; r < kLanes; ++r) {
      Element* line = lines + r * stride_;
      row + r < rows_ ? arrange(job_, first_row_ + row + r, line)
                      : void(memset(line, 0, length_ * sizeof(Element)));
    }
    const int64_t top = row / kBand * kBand, vectors = vectors_at(top);
    Ints* to = band_at(top) + (row - top) / kLanes;
    for (int64_t at = 0; at < length_; at += sizeof(Ints) / sizeof(Element)) {
      Ints square[kLanes];
      UNROLLED for (int r = 0; r < kLanes; ++r) square[r] = load<Ints>(lines + (r * stride_ + at));
      transpose<kLanes, 4>(square);
      UNROLLED for (int i = 0; i < kLanes; ++i, to += vectors)* to = square[i];
    }
  }

  // With `matrix`, each strip is decoded just before its use.
  void multiply_band(int64_t top, int64_t left, const Scratch<Element>& panel,
                     MatrixRows* matrix) const {
    const int vectors = vectors_at(top), width = strip_for(vectors);
    const int columns = at_most(job_.columns - left, kPanel);
    decltype(&multiply_strip<Kind, 1>) multiply;
    with_constant<1, 2, 3, 4>(vectors, [&](auto count) {
      if constexpr (count <= kBandVectors) multiply = multiply_strip<Kind, count>;
    });
    Floats sums[kPanel][kBandVectors];
    // A later band may have wider strips, which must find values too.
    for (int c = 0; c < round_up(columns, matrix ? strip_for(1) : 1); c += width) {
      Element* strip = panel + (rows_ > kBand ? c * stride_ : 0);
      if (matrix) decode_strip(*matrix, left + c, width, strip);
      const int64_t bytes = job_.matrix.row_bytes;
      const uint8_t* next = job_.matrix.codes + (first_column_ + left + c + width) * bytes;
      multiply(band_at(top), reinterpret_cast<const char*>(strip), stride_ * sizeof(Element),
               depth_, {next, matrix ? 4 * width * bytes / depth_ : 0}, sums + c);
    }
    store_sums(top, left, columns, sums);
  }

  void decode_strip(MatrixRows& matrix, int64_t left, int width, Element* strip) const {
    with_element_format(job_.format.element, [&](auto element) {
      for (int c = 0; c < width; ++c) {
        const CodedRow row = matrix(first_column_ + at_most(left + c, job_.columns - 1), 0);
        decode_row<Kind, decltype(element)::value>(row, length_, __builtin_ctz(job_.format.block),
                                                   strip + c * stride_);
      }
    });
  }

  void store_sums(int64_t top, int64_t left, int columns,
                  const Floats (*sums)[kBandVectors]) const {
    for (int v = 0; v < vectors_at(top); ++v) {
      const int rows = at_most(rows_ - top - v * kLanes, kLanes);
      const int64_t row = first_row_ + top + v * kLanes;
      int c = 0;
      for (; c + kLanes <= columns; c += kLanes) {
        Ints square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = as_int(sums[c + i][v]);
        transpose<kLanes, 4>(square);
        const Floats bias = job_.bias ? load<Floats>(job_.bias + left + c) : Floats{};
        with_wide_format(job_.target, [&](auto target) {
          auto* to = static_cast<Storage<target>*>(job_.output) + row * job_.columns + left + c;
          for (int r = 0; r < rows; ++r, to += job_.columns) {
            const Ints codes = encode<target>(job_.finished(as_float(square[r]), bias));
            store_low_bytes<sizeof *to>(reinterpret_cast<uint8_t*>(to), codes);
          }
        });
      }
      for (; c < columns; ++c) {
        for (int r = 0; r < rows; ++r) job_.store(row + r, left + c, sums[c][v][r]);
      }
    }
  }

  const Matmul& job_;
  const int64_t first_row_, rows_, first_column_, length_, depth_, stride_;
  const Scratch<Ints> bands_;
};

}  // namespace

MatmulInputs matmul_inputs() { return {sizeof(BFloat16Lanes::Element) == 2, true}; }

void run(const Matmul& job, Stream) {
  // Groups differ in size, so each is shared out by itself.
  for (int64_t group = 0; group < job.groups; ++group) {
    const auto [first, last] = job.rows_of(group);
    if (last - first > kFewRows) {
      job.is_bfloat16 ? Product<BFloat16Lanes>(job, group, first, last - first).run()
                      : Product<Float32Lanes>(job, group, first, last - first).run();
    } else if (last > first) {
      multiply_few(job, group, first, last - first);
    }
  }
}

}  // namespace te_overlay
