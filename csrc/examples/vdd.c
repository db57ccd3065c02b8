/* Contrasts one row of logits on the CPU, and draws a token from it. */
#include <sofa_kernels.h>
#include <stdio.h>
#include <stdlib.h>

enum { VOCAB = 4 };

static void check(sofa_status status) {
  if (status == SOFA_OK) return;
  fprintf(stderr, "%s: %s\n", sofa_status_message(status), sofa_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  const float with_image[VOCAB] = {2, 1, 0, -1}, without_image[VOCAB] = {3, 0, -2, -9}, uniform = 0.5f;
  const sofa_vdd_contrast contrast = {
      .batch = 1,
      .vocab = VOCAB,
      .logits = {with_image, VOCAB, SOFA_FLOAT32},
      .references = {{without_image, VOCAB, SOFA_FLOAT32}},
      .alpha = {.value = 1.0f},
      .beta = {.value = 0.1f},
  };
  const sofa_vdd_sampling sampling = {.temperature = {.value = 1.0f}, .top_p = {.value = 0.9f}, .uniform = &uniform};
  sofa_vdd_launch launch = {.device = SOFA_DEVICE_CPU, .threads = 1};
  float scores[VOCAB];
  int64_t token;

  /* On a CPU only the sampler needs a workspace. */
  check(sofa_vdd_logits(&contrast, scores, VOCAB, &launch));
  launch.workspace_bytes = sofa_vdd_sample_workspace(contrast.batch, contrast.vocab, &launch);
  launch.workspace = malloc(launch.workspace_bytes);
  check(sofa_vdd_sample(&contrast, &sampling, &token, &launch));
  free(launch.workspace);

  printf("sofa_kernels %s\n", sofa_version());
  printf("scores %g %g %g %g\n", scores[0], scores[1], scores[2], scores[3]);
  printf("token %d\n", (int)token);
  return EXIT_SUCCESS;
}
