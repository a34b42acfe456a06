// Calls every function of the header, rightly and wrongly: contract GENERATOR EMBEDDER
// It stands for a program written against the first release, so it only ever grows.

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kiln.h"

_Static_assert(KILN_STATUS_OK == 0 && KILN_STATUS_INPUT == 1 && KILN_STATUS_TOO_LONG == 2 &&
                   KILN_STATUS_IO == 3 && KILN_STATUS_MODEL == 4 && KILN_STATUS_DEVICE == 5 &&
                   KILN_STATUS_DOWNLOAD == 6 && KILN_STATUS_CAPACITY == 7 &&
                   KILN_STATUS_INTERNAL == 8 && KILN_PIECE_TEXT == 0 && KILN_PIECE_REASONING == 1 &&
                   KILN_FINISH_COMPLETE == 0 && KILN_FINISH_STOP == 1 &&
                   KILN_FINISH_MAX_TOKENS == 2 && KILN_FINISH_CONTEXT_FULL == 3 &&
                   KILN_FINISH_CANCELLED == 4,
               "compiled programs hold these numbers");

#define CHECK(condition)                                                            \
  do {                                                                              \
    if (!(condition)) {                                                             \
      fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, kiln_last_error()); \
      exit(1);                                                                      \
    }                                                                               \
  } while (0)
#define OK(call) CHECK((call) == KILN_STATUS_OK)
#define FAILS(call, status, words) \
  CHECK((call) == KILN_STATUS_##status && strstr(kiln_last_error(), words))
#define NULLS(call) FAILS(call, INPUT, "is null")
#define GARBLED(call) FAILS(call, INPUT, "not UTF-8")

typedef struct {
  char text[64];
  int calls, most;
} Heard;

static bool hear(void *user, kiln_piece piece, const char *text, size_t length) {
  Heard *heard = user;
  CHECK(piece == KILN_PIECE_TEXT && text[length] == 0);
  strncat(heard->text, text, sizeof heard->text - 1 - strlen(heard->text));
  return ++heard->calls != heard->most;
}

static void *cancel(void *request) {
  OK(kiln_request_cancel(request));
  return NULL;
}

static kiln_model *load(const char *name, const char *context) {
  kiln_builder *builder;
  kiln_model *model;
  OK(kiln_builder_new(name, &builder));
  OK(kiln_builder_set(builder, "device", "cpu"));
  OK(kiln_builder_set(builder, "context", context));
  OK(kiln_model_load(builder, &model));
  kiln_builder_free(builder);
  return model;
}

static void loading(const char *name, const char *not_a_model) {
  kiln_builder *builder;
  kiln_model *model = (kiln_model *)&model;
  NULLS(kiln_builder_new(NULL, &builder));
  NULLS(kiln_builder_new(name, NULL));
  GARBLED(kiln_builder_new("\xff", &builder));
  NULLS(kiln_builder_set(NULL, "threads", "1"));
  NULLS(kiln_model_load(NULL, &model));
  CHECK(model == NULL);

  OK(kiln_builder_new(name, &builder));
  NULLS(kiln_builder_set(builder, NULL, "1"));
  NULLS(kiln_builder_set(builder, "threads", NULL));
  GARBLED(kiln_builder_set(builder, "chat_template", "\xc3"));
  FAILS(kiln_builder_set(builder, "threads", "-1"), INPUT, "whole number");
  FAILS(kiln_builder_set(builder, "colour", "red"), INPUT, "colour");
  NULLS(kiln_model_load(builder, NULL));
  OK(kiln_builder_set(builder, "threads", "1"));
  OK(kiln_builder_set(builder, "gpu_layers", "1"));
  OK(kiln_builder_set(builder, "parallel", "2"));
  OK(kiln_builder_set(builder, "pooling", "mean"));
  OK(kiln_builder_set(builder, "embeddings", "true"));
  OK(kiln_builder_set(builder, "device", "gpu:99"));
  FAILS(kiln_model_load(builder, &model), DEVICE, "GPU");
  kiln_builder_free(builder);

  OK(kiln_builder_new("missing.gguf", &builder));
  FAILS(kiln_model_load(builder, &model), IO, "missing.gguf");
  kiln_builder_free(builder);
  OK(kiln_builder_new(not_a_model, &builder));
  FAILS(kiln_model_load(builder, &model), MODEL, "GGUF");
  kiln_builder_free(builder);
}

static void generating(const char *name) {
  kiln_model *model = load(name, "1000000"), *small = load(name, "2");
  kiln_request *request;
  kiln_finish finish;
  Heard heard = {0};
  NULLS(kiln_request_chat(NULL));
  NULLS(kiln_request_text(NULL, &request));
  GARBLED(kiln_request_text("\x80", &request));
  NULLS(kiln_request_add(NULL, "user", "a"));
  NULLS(kiln_request_set(NULL, "seed", "1"));
  NULLS(kiln_request_cancel(NULL));
  OK(kiln_request_chat(&request));
  NULLS(kiln_request_add(request, NULL, "a"));
  GARBLED(kiln_request_add(request, "user", "\xed\xa0\x80"));
  FAILS(kiln_request_add(request, "robot", "a"), INPUT, "role");
  kiln_request_free(request);

  OK(kiln_request_text("one two three", &request));
  FAILS(kiln_request_add(request, "user", "a"), INPUT, "no messages");
  NULLS(kiln_generate(NULL, request, hear, &heard, &finish));
  NULLS(kiln_generate(model, NULL, hear, &heard, &finish));
  NULLS(kiln_generate(model, request, NULL, &heard, &finish));
  NULLS(kiln_generate(model, request, hear, &heard, NULL));
  FAILS(kiln_generate(small, request, hear, &heard, &finish), TOO_LONG, "holds 2");
  OK(kiln_request_set(request, "top_p", "7"));
  FAILS(kiln_generate(model, request, hear, &heard, &finish), INPUT, "top_p");
  OK(kiln_request_set(request, "top_p", "1"));
  OK(kiln_request_set(request, "regex", "caf\xc3\xa9 au lait"));
  OK(kiln_request_set(request, "stop", " l"));
  OK(kiln_generate(model, request, hear, &heard, &finish));
  CHECK(finish == KILN_FINISH_STOP && strcmp(heard.text, "caf\xc3\xa9 au") == 0);
  kiln_request_free(request);

  OK(kiln_request_text("a", &request));
  OK(kiln_request_set(request, "ignore_eos", "true"));
  heard = (Heard){.most = 3};
  OK(kiln_generate(model, request, hear, &heard, &finish));
  CHECK(finish == KILN_FINISH_CANCELLED && heard.calls == 3);
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, cancel, request) == 0);
  OK(kiln_generate(model, request, hear, &heard, &finish));
  CHECK(finish == KILN_FINISH_CANCELLED && pthread_join(thread, NULL) == 0);
  OK(kiln_request_set(request, "max_tokens", "2"));
  OK(kiln_generate(model, request, hear, &heard, &finish));
  CHECK(finish == KILN_FINISH_MAX_TOKENS);
  kiln_request_free(request);
  kiln_model_free(small);
  kiln_model_free(model);
}

static void tokens_and_vectors(const char *generator, const char *embedder) {
  kiln_model *model = load(generator, "64");
  uint32_t tokens[64], wrong = 99999;
  char text[64];
  size_t count, length;
  OK(kiln_model_context(model, &count));
  CHECK(count == 64);
  NULLS(kiln_model_context(model, NULL));
  FAILS(kiln_tokenize(model, "a cat", NULL, 0, &length), CAPACITY, "give one for");
  OK(kiln_tokenize(model, "a cat", tokens, length, &count));
  CHECK(count == length);
  NULLS(kiln_tokenize(model, "a cat", NULL, 64, &length));
  NULLS(kiln_tokenize(model, "a cat", tokens, 64, NULL));
  GARBLED(kiln_tokenize(model, "\xfe", tokens, 64, &length));
  OK(kiln_detokenize(model, tokens, count, text, sizeof text, &length));
  CHECK(length == strlen(text) + 1 && strstr(text, "a cat"));
  FAILS(kiln_detokenize(model, tokens, count, text, length - 1, &length), CAPACITY, "holds");
  NULLS(kiln_detokenize(model, NULL, 1, text, sizeof text, &length));
  FAILS(kiln_detokenize(model, &wrong, 1, text, sizeof text, &length), INPUT, "99999");
  kiln_model_free(model);

  model = load(embedder, "64");
  float vector[1024], squares = 0;
  OK(kiln_embed(model, "a cat", vector, 1024, &length));
  for (size_t i = 0; i < length; i++) squares += vector[i] * vector[i];
  CHECK(fabsf(squares - 1) < 1e-4f);
  NULLS(kiln_embed(NULL, "a cat", vector, 1024, &length));
  NULLS(kiln_embed(model, NULL, vector, 1024, &length));
  kiln_model_free(model);
}

int main(int argc, char **argv) {
  CHECK(argc == 3 && *kiln_last_error() == 0);
  loading(argv[1], argv[0]);
  generating(argv[1]);
  tokens_and_vectors(argv[1], argv[2]);
  kiln_builder_free(NULL);
  kiln_model_free(NULL);
  kiln_request_free(NULL);
  puts(kiln_version());
}
