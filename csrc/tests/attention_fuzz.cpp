// Seeded fuzz of sofa_attention_cpu: random shapes, strides, options and span tables, valid or not, at every CPU
// level that can run, against the definition in double precision. Prints the levels, and the counts of calls.
//
// usage: attention_fuzz FIRST_SEED CASES
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "attention_case.h"
#include "expect.h"

namespace {

double mask_weight(const Case& c, int b, int i, int j) {
  const sofa_attention_args& args = c.args;
  if (c.is_padding(b, j) || (args.window && i - j >= args.window)) return 0;
  if (j <= i || args.unmasked) return 1;
  if (c.image(b, i) < 0 || c.image(b, j) < 0) return 0;
  const double sigma = args.sigmas ? args.sigmas[b * args.sigmas_stride] : args.sigma;
  const double within[] = {0, sigma, 1};
  return c.image(b, i) == c.image(b, j) ? within[args.within] : sigma;
}

// Calls visit(batch, head, token, output row, lse) for every query.
template <class Visit>
void define_rows(const Case& c, Visit visit) {
  const sofa_attention_args& args = c.args;
  for (int b = 0; b < args.batch; ++b) {
    const int queries = c.query_count(b), keys = c.key_count(b);
    for (int h = 0; h < args.heads; ++h) {
      const int kv = h / (args.heads / args.kv_heads);
      for (int query = 0; query < queries; ++query) {
        const int token = c.query_start(b) + query;
        std::vector<double> row(args.head_dim);
        double sum = 0;
        for (int j = 0; j < keys; ++j) {
          double weight = mask_weight(c, b, query + keys - queries, j), score = 0;
          if (weight == 0) continue;
          const float *q = c.q.row(b, h, token), *k = c.k.row(b, kv, c.key_start(b) + j);
          const float* v = c.v.row(b, kv, c.key_start(b) + j);
          for (int d = 0; d < args.head_dim; ++d) score += args.scale * q[d] * k[d];
          weight *= std::exp(args.softcap ? args.softcap * std::tanh(score / args.softcap) : score);
          for (int d = 0; d < args.head_dim; ++d) row[d] += weight * v[d];
          sum += weight;
        }
        for (double& x : row) x = sum ? x / sum : 0;
        visit(b, h, token, row, std::log(sum));
      }
    }
  }
}

void check_valid(Case& c, const std::vector<const char*>& levels) {
  // What no query owns, such as the gaps between strided rows, must keep its first value.
  std::vector<double> out(c.out.size(), Array::kUntouched), lse(c.lse.size(), Array::kUntouched);
  define_rows(c, [&](int b, int h, int token, const std::vector<double>& row, double log_sum) {
    std::copy(row.begin(), row.end(), out.begin() + c.out.index(b, h, token));
    if (c.args.lse) lse[c.lse.index(b, h, token)] = log_sum;
  });
  // Outputs lie within 2: half an ulp there, and for bfloat16 as much again for its rounded weights.
  const double tolerances[] = {5e-6, 5e-4, 8e-3};
  for (const char* level : levels) {
    sofa_set_cpu_level(level);
    std::vector<char> first_bits;
    for (const int threads : {1, 3}) {
      c.args.threads = threads;
      c.out.fill(Array::kUntouched);
      c.lse.fill(Array::kUntouched);
      expect(sofa_attention_cpu(&c.args) == SOFA_OK, "a valid call failed");
      expect(c.out.is_near(out, tolerances[c.args.dtype]), "wrong output");
      expect(c.lse.is_near(lse, 1e-5), "wrong lse");
      if (threads == 1) first_bits = c.out.bytes;
      expect(first_bits == c.out.bytes, "the bits depend on the thread count");
    }
  }
}

void check_refused(const Case& c, const sofa_attention_args& args, const char* name) {
  const std::vector<char> before = c.out.bytes;
  expect(sofa_attention_cpu(&args) == SOFA_INVALID_ARGUMENT, name);
  expect(std::strstr(sofa_last_error(), name), "the message does not name the argument");
  expect(before == c.out.bytes, "a refused call wrote output");
}

int check_bad_arguments(const Case& c, Random& random) {
  const int64_t huge = random.pick({INT64_MAX, INT64_MIN, int64_t{1} << 60});
  const std::vector<int32_t> falling(c.args.batch + 1, random.pick({-1, INT32_MIN, INT32_MAX}));
  int calls = 0;
#define REFUSE(name, ...)              \
  {                                    \
    sofa_attention_args args = c.args; \
    __VA_ARGS__;                       \
    check_refused(c, args, name);      \
    ++calls;                           \
  }
  REFUSE("batch", args.batch = huge)
  REFUSE("heads", args.heads = huge)
  REFUSE("kv_heads", args.kv_heads = random.pick<int64_t>({0, huge, args.heads + 1}))
  REFUSE("query_length", args.query_length = huge)
  REFUSE("key_length", args.key_length = huge)
  REFUSE("head_dim", args.head_dim = random.pick<int64_t>({0, huge, SOFA_ATTENTION_MAX_HEAD_DIM + 1}))
  REFUSE("span_count", args.span_count = huge)
  REFUSE("spans", args.spans = nullptr, args.span_count = 1)
  REFUSE("k has a stride", args.k_strides.head = huge)
  REFUSE("out has a stride", args.out_strides.batch = huge)
  REFUSE("v must be aligned", args.v = reinterpret_cast<const char*>(&args) + 1)
  REFUSE("query_starts", args.query_starts = falling.data())
  REFUSE("sigma", args.sigmas = nullptr, args.sigma = random.pick({-0.1f, 1.1f, NAN}))
  REFUSE("scale", args.scale = random.pick({NAN, INFINITY}))
  REFUSE("softcap", args.softcap = random.pick({-1.0f, NAN, INFINITY}))
  REFUSE("window", args.window = -1)
  REFUSE("unmasked", args.unmasked = 1, args.window = 1)
  REFUSE("within", args.within = random.pick({-1, 3}))
  REFUSE("dtype", args.dtype = random.pick({-1, 3}))
  REFUSE("threads", args.threads = random.pick({-1, INT32_MAX}))
  if (c.args.key_length) REFUSE("k must not be NULL", args.k = nullptr)
  return calls;
}

}  // namespace

int main(int count, char** words) {
  expect(count == 3, "usage: attention_fuzz FIRST_SEED CASES");
  expect(sofa_attention_cpu(nullptr) == SOFA_INVALID_ARGUMENT, "NULL was accepted");
  std::vector<const char*> levels;
  for (const char* level : {"generic", "avx2", "avx512", "avx512_bf16"}) {
    if (sofa_set_cpu_level(level) == SOFA_OK) levels.push_back(level);
  }
  int valid = 0, bad_tables = 0, bad_arguments = 0;
  const unsigned first = std::atoi(words[1]), last = first + std::atoi(words[2]);
  for (seed = first; seed < last; ++seed) {
    Random random(seed);
    Case c(random);
    if (c.has_valid_images()) {
      check_valid(c, levels);
      bad_arguments += check_bad_arguments(c, random);
      ++valid;
    } else {
      check_refused(c, c.args, c.args.image_ids ? "image_ids[" : "spans[");
      ++bad_tables;
    }
  }
  for (const char* level : levels) std::printf("%s ", level);
  std::printf("\n%d valid, %d bad tables, %d bad arguments\n", valid, bad_tables, bad_arguments);
}
