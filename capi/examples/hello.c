// Asks a model one question: hello MODEL QUESTION

#include <stdio.h>

#include "kiln.h"

static bool print(void *user, kiln_piece piece, const char *text, size_t length) {
  (void)user;
  FILE *out = piece == KILN_PIECE_TEXT ? stdout : stderr;
  return fwrite(text, 1, length, out) == length && fflush(out) == 0;
}

int main(int argc, char **argv) {
  if (argc != 3) {
    fputs("usage: hello MODEL QUESTION\n", stderr);
    return 2;
  }
  kiln_builder *builder = NULL;
  kiln_model *model = NULL;
  kiln_request *request = NULL;
  kiln_finish finish;

  // KILN_STATUS_OK is 0, so the first failure ends the chain.
  bool failed = kiln_builder_new(argv[1], &builder) || kiln_model_load(builder, &model) ||
                kiln_request_chat(&request) || kiln_request_add(request, "user", argv[2]) ||
                kiln_request_set(request, "temperature", "0") ||
                kiln_request_set(request, "max_tokens", "256") ||
                kiln_generate(model, request, print, NULL, &finish);
  if (failed) {
    fprintf(stderr, "error: %s\n", kiln_last_error());
  } else {
    putchar('\n');
  }

  kiln_request_free(request);
  kiln_model_free(model);
  kiln_builder_free(builder);
  return failed;
}
