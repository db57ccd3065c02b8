// Seeded fuzz of the VDD entry points: random shapes, strides, dtypes and parameters, valid or not, against the
// definition by sorting in double precision. It shares no code with the kernels. "cpu" tries every level that can run;
// "cuda" is for a build with SOFA_EMULATE_CUDA, whose device memory is the host's.
//
// usage: vdd_fuzz cpu|cuda FIRST_SEED CASES MOST_TOKENS
#include <cstdio>
#include <numeric>
#include <string_view>

#include "expect.h"
#include "vdd_case.h"

namespace {

// False for a bad row.
bool check_scores(const Case& c, int row, const Matrix& scores) {
  float peak = -INFINITY;
  bool good = c.alpha[row] >= 0 && c.beta[row] <= 1;
  for (int token = 0; token < c.vocab; ++token) {
    peak = std::max(peak, c.inputs[0].get(row, token));
    good &= !std::isnan(c.inputs[0].get(row, token));
  }
  good &= std::isfinite(peak);
  const float cutoff = peak + float(std::log(double(c.beta[row])));
  for (int token = 0; token < c.vocab; ++token) {
    const double actual = scores.get(row, token), logit = c.inputs[0].get(row, token), alpha = c.alpha[row];
    const double reference = (double(c.inputs[1].get(row, token)) + c.inputs.back().get(row, token)) / 2;
    if (!good) {
      expect(std::isnan(actual), "a bad row is not NaN");
    } else if (logit < cutoff || logit == -INFINITY) {
      expect(actual == -INFINITY, "a token below the cutoff was kept");
    } else if (!std::isfinite(reference)) {
      expect(actual == logit, "a token without a reference lost its logit");
    } else {
      const double size = (1 + alpha) * std::fabs(logit) + alpha * std::fabs(reference);
      const bool may_overflow = size > 1e38 || std::fabs(reference) > 1e38;
      expect(std::fabs(actual - ((1 + alpha) * logit - alpha * reference)) <= 3e-7 * size ||
                 (may_overflow && actual == logit),
             "wrong score");
    }
  }
  return good;
}

void check_token(const Case& c, int row, const Matrix& scores, int64_t token) {
  constexpr double kRounding = 2e-6;  // of a probability, from float32 exponentials
  expect(0 <= token && token < c.vocab, "the token is out of range");
  std::vector<std::pair<float, int>> order;  // (-score, token)
  for (int t = 0; t < c.vocab; ++t) {
    if (scores.get(row, t) > -INFINITY) order.emplace_back(-scores.get(row, t), t);
  }
  std::sort(order.begin(), order.end());
  if (c.temperature[row] == 0) return expect(token == order[0].second, "greedy missed the best token");
  while (c.top_k[row] && int64_t(order.size()) > c.top_k[row] && order.back().first > order[c.top_k[row] - 1].first) {
    order.pop_back();
  }
  std::vector<double> weights;
  for (const auto& entry : order)
    weights.push_back(std::exp((double(order[0].first) - entry.first) / c.temperature[row]));
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);

  // `doubtful` is the weight of the tokens that rounding may put on either side of top-p.
  double kept = 0, doubtful = 0, earlier = 0, own = 0;
  for (size_t i = 0; i < order.size() && kept <= (c.top_p[row] + kRounding) * total; kept += weights[i++]) {
    if (i > 0 && c.top_p[row] < 1 && kept > (c.top_p[row] - kRounding) * total) doubtful += weights[i];
    if (order[i].second < token) earlier += weights[i];
    if (order[i].second == token) own = weights[i];
  }
  expect(own > 0, "the token is not a survivor");
  const double place = c.uniform[row] * kept, slack = kRounding * kept + doubtful;
  expect(earlier - slack <= place && place <= earlier + own + slack, "the token is not at the uniform number's place");
}

struct Call {
  sofa_vdd_contrast contrast;
  sofa_vdd_sampling sampling;
  sofa_vdd_launch launch;
  std::vector<int64_t> tokens;
  size_t missing_bytes = 0;

  template <class Run>
  sofa_status with_workspace(size_t bytes, Run run) {
    std::vector<char> workspace(bytes, 0x5b);
    launch.workspace = workspace.data();
    launch.workspace_bytes = bytes - missing_bytes;
    return run();
  }

  sofa_status logits(const Matrix& out) {
    return with_workspace(sofa_vdd_logits_workspace(contrast.batch, contrast.vocab, &launch), [&] {
      return sofa_vdd_logits(&contrast, (float*)out.view().data, out.view().row_stride, &launch);
    });
  }

  sofa_status sample() {
    return with_workspace(sofa_vdd_sample_workspace(contrast.batch, contrast.vocab, &launch),
                          [&] { return sofa_vdd_sample(&contrast, &sampling, tokens.data(), &launch); });
  }
};

void check_refusal(Random& random, Call call) {
  const float negative = random.pick({-1e-9f, NAN, -INFINITY}), above_one = random.pick({1.001f, NAN, negative});
  const std::vector<float> negatives(call.contrast.batch, negative);
  const char* name;
  switch (random.between(0, call.launch.device == SOFA_DEVICE_CPU ? 16 : 13)) {
    case 0: name = "alpha", call.contrast.alpha = {random.pick({negative, INFINITY}), nullptr}; break;
    case 1: name = "beta", call.contrast.beta = {above_one, nullptr}; break;
    case 2: name = "temperature", call.sampling.temperature = {negative, nullptr}; break;
    case 3: name = "top_k", call.sampling.top_k = {random.pick<int64_t>({-1, INT64_MIN}), nullptr}; break;
    case 4: name = "top_p", call.sampling.top_p = {above_one, nullptr}; break;
    case 5: name = "batch", call.contrast.batch = random.pick<int64_t>({-1, SOFA_VDD_MAX_BATCH + 1, INT64_MAX}); break;
    case 6: name = "vocab", call.contrast.vocab = random.pick<int64_t>({0, SOFA_VDD_MAX_VOCAB + 1, INT64_MIN}); break;
    case 7: name = "logits", call.contrast.logits.row_stride = INT64_MIN; break;
    case 8: name = "logits", call.contrast.logits.data = (const char*)call.contrast.logits.data + 1; break;
    case 9: name = "references[0]", call.contrast.references[0].data = nullptr; break;
    case 10: name = "dtype", call.contrast.references[0].dtype = random.pick({-1, 3}); break;
    case 11: name = "uniform", call.sampling.uniform = nullptr; break;
    case 12: name = "device", call.launch.device = 2; break;
    case 13: name = "threads", call.launch.threads = random.pick({-1, INT32_MAX}); break;
    case 14: name = "workspace_bytes", call.missing_bytes = 1; break;
    case 15: name = "uniform[0]", call.sampling.uniform = negatives.data(); break;
    default: name = "beta[0]", call.contrast.beta.per_row = negatives.data();
  }
  expect(call.sample() == SOFA_INVALID_ARGUMENT && std::strstr(sofa_last_error(), name), name);
}

// A GPU cannot refuse a value in its own memory, and must spoil that row alone.
void spoil_a_row(Random& random, Case& c) {
  const int row = random.between(0, c.batch - 1);
  Parameter<float>& parameter = *random.pick({&c.alpha, &c.beta, &c.temperature, &c.top_p});
  parameter.per_row = true;
  parameter[row] = NAN;
}

}  // namespace

int main(int count, char** words) {
  expect(count == 5, "usage: vdd_fuzz cpu|cuda FIRST_SEED CASES MOST_TOKENS");
  const bool cuda = std::string_view(words[1]) == "cuda";
  std::vector<const char*> levels;
  for (const char* level : {"generic", "avx2", "avx512", "avx512_bf16"}) {
    if (sofa_set_cpu_level(level) == SOFA_OK && (!cuda || levels.empty())) levels.push_back(level);
  }
  int good_rows = 0, bad_rows = 0;
  const unsigned first = std::atoi(words[2]), last = first + std::atoi(words[3]);
  for (seed = first; seed < last; ++seed) {
    Random random(seed);
    Case c(random, std::atoi(words[4]));
    if (cuda && random.one_in(8)) spoil_a_row(random, c);
    const sofa_vdd_launch launch{cuda ? SOFA_DEVICE_CUDA : SOFA_DEVICE_CPU, random.between(1, 5), nullptr, nullptr, 0};
    for (const char* level : levels) {
      sofa_set_cpu_level(level);
      Call call{c.contrast(), c.sampling(), launch, std::vector<int64_t>(c.batch, -7)};
      check_refusal(random, call);
      Matrix scores(random, SOFA_FLOAT32, c.batch, c.vocab, false);
      expect(call.logits(scores) == SOFA_OK && call.sample() == SOFA_OK, "a valid call failed");
      for (int row = 0; row < c.batch; ++row) {
        if (check_scores(c, row, scores) && c.temperature[row] >= 0 && c.top_p[row] >= 0) {
          check_token(c, row, scores, call.tokens[row]);
          ++good_rows;
        } else {
          expect(call.tokens[row] == -1, "a bad row drew a token");
          ++bad_rows;
        }
        scores.erase(row, c.vocab);
      }
      expect(size_t(std::count(scores.bytes.begin(), scores.bytes.end(), -1)) == scores.bytes.size(),
             "a write between the rows");
    }
  }
  for (const char* level : levels) std::printf("%s ", cuda ? "cuda" : level);
  std::printf("\n%d %d\n", good_rows, bad_rows);
}
