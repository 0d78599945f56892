// For tests only: runs every CPU kernel on fixed bits, without torch, and prints a hash of each
// result. A build for Arm, under an emulator, must print what the native build prints.
#include <cstdio>
#include <random>
#include <vector>

#include "../../../te_overlay/kernels/csrc/kernels.h"

extern "C" int32_t torch_parallel_for(int64_t begin, int64_t end, int64_t,
                                      void (*body)(int64_t, int64_t, void*), void* context) {
  body(begin, end, context);
  return 0;
}

using namespace te_overlay;
using Buffer = std::vector<uint8_t>;

constexpr int64_t kRows = 300, kColumns = 353;
constexpr Format kTensorFormats[] = {Format::kFloat32, Format::kBFloat16, Format::kFloat16,
                                     Format::kE4M3, Format::kE5M2};

static void print_hash(const char* name, const Buffer& bytes) {
  uint64_t hash = 0;
  for (uint8_t byte : bytes) hash = (hash + byte) * 0x100000001B3;
  printf("%s %016llx\n", name, static_cast<unsigned long long>(hash));
}

static void digest_casts(Buffer& input) {
  for (Format source : kTensorFormats) {
    for (Format target : kTensorFormats) {
      Buffer output(input.size()), transposed(input.size());
      const float scale = 0.3f;
      float amax = 0;
      Convert job{kRows, kColumns, source, target, {input.data(), kColumns, 1}};
      job.output = {output.data(), kColumns, 1};
      if (is_fp8(target)) job.transposed = {transposed.data(), kRows, 1};
      job.scale = &scale, job.amax = &amax;
      run(job, nullptr);
      print_hash("cast", output), print_hash("transposed", transposed), printf("amax %a\n", amax);
    }
  }
}

static void digest_swizzles(Buffer& input) {
  for (Layout layout : {Layout::kNvidia, Layout::kGfx950}) {
    for (Matrix plain : {Matrix{input.data(), kColumns, 1}, Matrix{input.data(), 1, kRows}}) {
      Buffer swizzled(input.size()), restored(input.size());
      run(Swizzle{kRows, kColumns, layout, plain, swizzled.data(), false}, nullptr);
      plain.data = restored.data();
      run(Swizzle{kRows, kColumns, layout, plain, swizzled.data(), true}, nullptr);
      print_hash("swizzle", swizzled), print_hash("unswizzle", restored);
    }
  }
}

static void digest_mx(Buffer& input) {
  const uint64_t seed = 7;
  for (Format element :
       {Format::kE4M3, Format::kE5M2, Format::kE2M3, Format::kE3M2, Format::kE2M1}) {
    for (Format scale : {Format::kE8M0, Format::kE5M3, Format::kFloat32}) {
      Quantize job{{1, kRows, kColumns, Format::kE4M3, {input.data(), kColumns, 1}},
                   {element, scale, 32, scale == Format::kFloat32 ? 32 : 1}};
      job.along_rows = Blocks(1, kRows, kColumns, job.format,
                              job.format.height > 1 ? Layout::kPlain : Layout::kNvidia);
      job.along_columns = Blocks(1, kColumns, kRows, job.format, Layout::kPlain);
      job.along_columns.seed = &seed;
      Buffer results(2 * input.size()), values(input.size());
      uint8_t* next = results.data();
      for (Blocks* output : {&job.along_rows, &job.along_columns}) {
        output->codes = next, output->scales = next + input.size() / 8 * 4, next += input.size();
      }
      run(job, nullptr);
      run(Dequantize{job.along_rows, job.format, Format::kFloat16, values.data()}, nullptr);
      print_hash("quantize", results), print_hash("dequantize", values);
    }
  }
}

static void digest_any_block(Buffer& input) {
  Quantize job{{1, kRows, kColumns, Format::kE4M3, {input.data(), 1, kRows}},
               {Format::kE3M2, Format::kE8M0, 23}};
  Buffer codes(input.size()), scales(input.size()), values(input.size());
  job.along_rows = Blocks(1, kRows, kColumns, job.format, Layout::kPlain);
  job.along_rows.codes = codes.data(), job.along_rows.scales = scales.data();
  run_any_block(job, nullptr);
  run_any_block(Dequantize{job.along_rows, job.format, Format::kFloat32, values.data()}, nullptr);
  print_hash("any block", codes), print_hash("its scales", scales),
      print_hash("its values", values);
}

// Every sum is exact, so its order does not matter.
static void digest_matmul(Buffer& input) {
  constexpr int64_t kLength = 160;
  std::vector<float> rows(kRows * kLength);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = input[i] % 8;
  Buffer scales(kColumns * kLength / 32);
  for (size_t i = 0; i < scales.size(); ++i) scales[i] = 127 + input[i] % 3;
  for (Format element : {Format::kE2M1, Format::kE2M3}) {
    for (int64_t count : {3, 41}) {
      const BlockFormat format{element, Format::kE8M0, 32};
      Matmul job{Blocks(1, kColumns, kLength, format, Layout::kPlain), format, count, kLength,
                 kColumns};
      Buffer output(4 * count * kColumns);
      job.matrix.codes = input.data(), job.matrix.scales = scales.data();
      job.input = rows.data(), job.input_length = kLength, job.output = output.data();
      run(job, nullptr);
      print_hash("matmul", output);
    }
  }
}

static void digest_adam(const Buffer& input) {
  for (Moments moments : {Moments::kHalfVariance, Moments::kRootVariance}) {
    Buffer parts[4] = {input, input, input, input};
    for (Buffer& part : parts) {
      for (uint8_t& byte : part) byte &= 0x37;  // Finite and positive in every format.
    }
    Buffer block_scales(3 * kRows * kColumns, 120);
    float scale_inv = 1, amax = 2;
    AdamScales scales;
    Adam job{{0.9f, 0.99f, 0.1f, 0.01f, 1e-8f, 0.01f, 0.999f, 0, 1, 2.4f},
             moments,
             Format::kE4M3,
             1,
             &scales};
    const auto buffer = [&](int i) {
      return BlockedBuffer{parts[i + 1].data(), block_scales.data() + i * kRows * kColumns};
    };
    job.tensors[0] = {reinterpret_cast<uint16_t*>(parts[0].data()),
                      &scale_inv,
                      &amax,
                      buffer(0),
                      buffer(1),
                      buffer(2),
                      nullptr,
                      kRows,
                      kColumns,
                      Divisor(ceil_div(kColumns, kAdamBlock)),
                      12345};
    run_each(AdamScalesTask{job}, 1, nullptr);
    run(job, nullptr);
    for (int i = 0; i < 3; ++i) print_hash("adam", parts[i]);
    print_hash("scales", block_scales), printf("amax %a\n", amax);
  }
}

int main() {
  Buffer input(kRows * kColumns * 4);
  std::mt19937 random;
  for (uint8_t& byte : input) byte = random();
  digest_casts(input);
  digest_swizzles(input);
  digest_mx(input);
  digest_any_block(input);
  digest_matmul(input);
  digest_adam(input);
}
