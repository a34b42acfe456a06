// Calls every function of the header, rightly and wrongly: contract GENERATOR EMBEDDER
// The variables ADAPTER and RERANKER name a LoRA adapter for the generator, and a reranker.
// MEDIA names the folder of the models that see and hear.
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

// Loads the builder's model, and sums the log-probabilities of one fixed answer.
static float likelihood(const kiln_builder *builder) {
  kiln_model *model;
  kiln_request *request;
  kiln_reply *reply;
  kiln_finish finish;
  Heard heard = {0};
  float logprobs[64], sum = 0;
  size_t length;
  OK(kiln_model_load(builder, &model));
  OK(kiln_request_text("one two", &request));
  OK(kiln_request_set(request, "regex", "three"));
  OK(kiln_request_set(request, "temperature", "0"));
  OK(kiln_request_set(request, "logprobs", "0"));
  OK(kiln_generate_reply(model, request, hear, &heard, &finish, &reply));
  OK(kiln_reply_logprobs(reply, logprobs, 64, &length));
  for (size_t i = 0; i < length; i++) sum += logprobs[i];
  kiln_reply_free(reply);
  kiln_request_free(request);
  kiln_model_free(model);
  return sum;
}

static void adapters_speculation_and_caches(const char *name, const char *embedder) {
  const char *adapter = getenv("ADAPTER");
  kiln_builder *builder;
  kiln_model *model;
  OK(kiln_builder_new(name, &builder));
  OK(kiln_builder_set(builder, "device", "cpu"));
  OK(kiln_builder_set(builder, "context", "64"));
  float plain = likelihood(builder);

  FAILS(kiln_builder_set(builder, "prompt_lookup", "yes"), INPUT, "true or false");
  OK(kiln_builder_set(builder, "prompt_lookup", "true"));
  OK(kiln_builder_set(builder, "draft_model", embedder));
  FAILS(kiln_model_load(builder, &model), INPUT, "cannot generate");
  OK(kiln_builder_set(builder, "draft_model", name));
  CHECK(plain < 0 && likelihood(builder) == plain);

  FAILS(kiln_builder_set(builder, "cache_type_k", "q3"), INPUT, "f16, q8_0 or q4_0");
  FAILS(kiln_builder_set(builder, "cache_type_v", ""), INPUT, "cache_type_v");
  OK(kiln_builder_set(builder, "cache_type_k", "q4_0"));
  CHECK(likelihood(builder) != plain);
  OK(kiln_builder_set(builder, "cache_type_k", "f16"));
  OK(kiln_builder_set(builder, "cache_type_v", "q8_0"));
  CHECK(likelihood(builder) != plain);
  OK(kiln_builder_set(builder, "cache_type_v", "f16"));

  NULLS(kiln_builder_add_lora(NULL, adapter, 1));
  NULLS(kiln_builder_add_lora(builder, NULL, 1));
  GARBLED(kiln_builder_add_lora(builder, "\xff", 1));
  OK(kiln_builder_add_lora(builder, adapter, 0.5f));
  CHECK(fabsf(likelihood(builder) - plain) > 0.01f);
  // The same adapter with the opposite scale undoes the first.
  OK(kiln_builder_add_lora(builder, adapter, -0.5f));
  CHECK(fabsf(likelihood(builder) - plain) < 0.01f);
  OK(kiln_builder_add_lora(builder, "missing.gguf", 1));
  FAILS(kiln_model_load(builder, &model), IO, "missing.gguf");
  OK(kiln_builder_add_lora(builder, adapter, NAN));
  FAILS(kiln_model_load(builder, &model), INPUT, "finite");
  kiln_builder_free(builder);
}

static void replies(const char *name) {
  kiln_model *model = load(name, "1000000");
  kiln_request *request;
  kiln_reply *reply = (kiln_reply *)&reply;
  kiln_finish finish;
  Heard heard = {0};
  uint32_t tokens[4], top[3];
  float logprobs[4], top_logprobs[3];
  size_t length;
  OK(kiln_request_text("a", &request));
  OK(kiln_request_set(request, "ignore_eos", "true"));
  OK(kiln_request_set(request, "temperature", "0"));
  NULLS(kiln_generate_reply(NULL, request, hear, &heard, &finish, &reply));
  CHECK(reply == NULL);
  NULLS(kiln_generate_reply(model, NULL, hear, &heard, &finish, &reply));
  NULLS(kiln_generate_reply(model, request, NULL, &heard, &finish, &reply));
  NULLS(kiln_generate_reply(model, request, hear, &heard, NULL, &reply));
  NULLS(kiln_generate_reply(model, request, hear, &heard, &finish, NULL));

  heard = (Heard){.most = 3};
  OK(kiln_generate_reply(model, request, hear, &heard, &finish, &reply));
  FAILS(kiln_reply_tokens(reply, NULL, 0, &length), CAPACITY, "give one for");
  CHECK(finish == KILN_FINISH_CANCELLED && heard.calls == 3 && length >= 3);
  OK(kiln_reply_logprobs(reply, NULL, 0, &length));
  CHECK(length == 0);
  kiln_reply_free(reply);
  OK(kiln_request_cancel(request));
  OK(kiln_generate_reply(model, request, hear, &heard, &finish, &reply));
  OK(kiln_reply_tokens(reply, NULL, 0, &length));
  CHECK(finish == KILN_FINISH_CANCELLED && length == 0);
  kiln_reply_free(reply);

  OK(kiln_request_set(request, "max_tokens", "4"));
  OK(kiln_request_set(request, "logprobs", "true"));
  FAILS(kiln_generate_reply(model, request, hear, &heard, &finish, &reply), INPUT, "whole number");
  OK(kiln_request_set(request, "logprobs", "3"));
  OK(kiln_generate_reply(model, request, hear, &heard, &finish, &reply));
  FAILS(kiln_request_add_reply(request, reply), INPUT, "no messages");
  FAILS(kiln_request_add_tool_result(request, "id", "done"), INPUT, "no messages");
  FAILS(kiln_request_add_tool(request, "switch", "", "{}"), INPUT, "no tools");
  // A reply outlives its request and its model.
  kiln_request_free(request);
  kiln_model_free(model);

  OK(kiln_reply_tokens(reply, tokens, 4, &length));
  CHECK(finish == KILN_FINISH_MAX_TOKENS && length == 4);
  OK(kiln_reply_logprobs(reply, logprobs, 4, &length));
  CHECK(length == 4);
  for (size_t i = 0; i < 4; i++) {
    OK(kiln_reply_top_logprobs(reply, i, top, top_logprobs, 3, &length));
    CHECK(length == 3 && top[0] == tokens[i] && top_logprobs[0] == logprobs[i]);
    CHECK(logprobs[i] < 0 && top_logprobs[1] <= logprobs[i] && top_logprobs[2] <= top_logprobs[1]);
  }
  NULLS(kiln_reply_tokens(NULL, tokens, 4, &length));
  NULLS(kiln_reply_tokens(reply, NULL, 4, &length));
  NULLS(kiln_reply_tokens(reply, tokens, 4, NULL));
  NULLS(kiln_reply_logprobs(NULL, logprobs, 4, &length));
  NULLS(kiln_reply_logprobs(reply, NULL, 4, &length));
  NULLS(kiln_reply_logprobs(reply, logprobs, 4, NULL));
  FAILS(kiln_reply_logprobs(reply, logprobs, 3, &length), CAPACITY, "give one for 4");
  NULLS(kiln_reply_top_logprobs(NULL, 0, top, top_logprobs, 3, &length));
  NULLS(kiln_reply_top_logprobs(reply, 0, NULL, top_logprobs, 3, &length));
  NULLS(kiln_reply_top_logprobs(reply, 0, top, NULL, 3, &length));
  NULLS(kiln_reply_top_logprobs(reply, 0, top, top_logprobs, 3, NULL));
  FAILS(kiln_reply_top_logprobs(reply, 0, top, top_logprobs, 2, &length), CAPACITY, "one for 3");
  FAILS(kiln_reply_top_logprobs(reply, 4, top, top_logprobs, 3, &length), INPUT, "cannot be 4");
  kiln_reply_free(reply);
}

static void tools(const char *generator) {
  const char *schema =
      "{\"type\": \"object\", \"properties\": {\"on\": {\"const\": true}},"
      " \"required\": [\"on\"], \"additionalProperties\": false}";
  // The template fails on the user's word "check", and shows the result and its call as it does.
  const char *template =
      "{% if messages[-1].content == 'check' %}"
      "{{ raise_exception(messages[-3].content ~ messages[-4].content) }}{% endif %}"
      "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";
  kiln_builder *builder;
  kiln_model *model;
  kiln_request *request;
  kiln_reply *reply;
  kiln_finish finish;
  Heard heard = {0};
  const char *id, *name, *arguments;
  size_t count;
  OK(kiln_builder_new(generator, &builder));
  OK(kiln_builder_set(builder, "device", "cpu"));
  OK(kiln_builder_set(builder, "context", "2048"));
  OK(kiln_builder_set(builder, "chat_template", template));
  OK(kiln_model_load(builder, &model));
  kiln_builder_free(builder);

  OK(kiln_request_chat(&request));
  OK(kiln_request_add(request, "user", "lights"));
  OK(kiln_request_set(request, "seed", "1"));
  NULLS(kiln_request_add_tool(NULL, "switch", "", schema));
  NULLS(kiln_request_add_tool(request, NULL, "", schema));
  NULLS(kiln_request_add_tool(request, "switch", NULL, schema));
  NULLS(kiln_request_add_tool(request, "switch", "", NULL));
  GARBLED(kiln_request_add_tool(request, "switch", "\xff", schema));
  OK(kiln_request_add_tool(request, "switch", "Sets the lights", "{"));
  FAILS(kiln_generate_reply(model, request, hear, &heard, &finish, &reply), INPUT, "not JSON");
  OK(kiln_request_add_tool(request, "switch", "Sets the lights", schema));
  OK(kiln_request_set(request, "require_tool", "switch"));
  FAILS(kiln_generate_reply(model, request, hear, &heard, &finish, &reply), INPUT, "true or false");
  OK(kiln_request_set(request, "require_tool", "true"));
  OK(kiln_generate_reply(model, request, hear, &heard, &finish, &reply));

  OK(kiln_reply_tool_call_count(reply, &count));
  CHECK(finish == KILN_FINISH_COMPLETE && count > 0);
  NULLS(kiln_reply_tool_call_count(NULL, &count));
  NULLS(kiln_reply_tool_call_count(reply, NULL));
  NULLS(kiln_reply_tool_call(NULL, 0, &id, &name, &arguments));
  NULLS(kiln_reply_tool_call(reply, 0, NULL, &name, &arguments));
  NULLS(kiln_reply_tool_call(reply, 0, &id, NULL, &arguments));
  NULLS(kiln_reply_tool_call(reply, 0, &id, &name, NULL));
  FAILS(kiln_reply_tool_call(reply, count, &id, &name, &arguments), INPUT, "tool calls");
  OK(kiln_reply_tool_call(reply, 0, &id, &name, &arguments));
  CHECK(*id && strcmp(name, "switch") == 0 && strstr(arguments, "\"on\""));

  NULLS(kiln_request_add_reply(NULL, reply));
  NULLS(kiln_request_add_reply(request, NULL));
  NULLS(kiln_request_add_tool_result(NULL, id, "lit"));
  NULLS(kiln_request_add_tool_result(request, NULL, "lit"));
  NULLS(kiln_request_add_tool_result(request, id, NULL));
  GARBLED(kiln_request_add_tool_result(request, id, "\xff"));
  OK(kiln_request_add_reply(request, reply));
  OK(kiln_request_add_tool_result(request, id, "glowing"));
  kiln_reply_free(reply);
  OK(kiln_request_set(request, "require_tool", "false"));
  OK(kiln_request_set(request, "max_tokens", "1"));
  OK(kiln_generate(model, request, hear, &heard, &finish));
  OK(kiln_request_add(request, "assistant", "Done."));
  OK(kiln_request_add(request, "user", "check"));
  FAILS(kiln_generate(model, request, hear, &heard, &finish), INPUT, "switch");
  CHECK(strstr(kiln_last_error(), "glowing"));
  kiln_request_free(request);
  kiln_model_free(model);
}

static void ranking(const char *embedder) {
  kiln_model *model = load(getenv("RERANKER"), "64");
  const char *documents[] = {"clay", "anoven", NULL, "\xff"};
  float scores[2], alone;
  size_t length;
  OK(kiln_rank(model, "kiln", documents, 2, scores, 2, &length));
  CHECK(length == 2 && scores[0] != scores[1]);
  OK(kiln_rank(model, "kiln", documents + 1, 1, &alone, 1, &length));
  CHECK(fabsf(alone - scores[1]) < 1e-4f);
  OK(kiln_rank(model, "kiln", NULL, 0, NULL, 0, &length));
  CHECK(length == 0);
  FAILS(kiln_rank(model, "kiln", documents, 2, scores, 1, &length), CAPACITY, "give one for 2");
  NULLS(kiln_rank(NULL, "kiln", documents, 2, scores, 2, &length));
  NULLS(kiln_rank(model, NULL, documents, 2, scores, 2, &length));
  NULLS(kiln_rank(model, "kiln", NULL, 2, scores, 2, &length));
  NULLS(kiln_rank(model, "kiln", documents, 2, NULL, 2, &length));
  NULLS(kiln_rank(model, "kiln", documents, 2, scores, 2, NULL));
  FAILS(kiln_rank(model, "kiln", documents + 1, 2, scores, 2, &length), INPUT, "1 is null");
  GARBLED(kiln_rank(model, "kiln", documents + 3, 1, scores, 2, &length));
  kiln_model_free(model);

  model = load(embedder, "64");
  FAILS(kiln_rank(model, "kiln", documents, 2, scores, 2, &length), INPUT, "use a reranker");
  kiln_model_free(model);
}

static const char *media_path(const char *name) {
  static char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("MEDIA"), name);
  return path;
}

typedef kiln_status Attach(kiln_request *, const void *, size_t);

static kiln_status ask_about(kiln_model *model, Attach *attach, const char *name, Heard *heard) {
  static char bytes[1 << 20];
  FILE *file = fopen(media_path(name), "rb");
  CHECK(file);
  size_t length = fread(bytes, 1, sizeof bytes, file);
  fclose(file);

  kiln_request *request;
  kiln_finish finish;
  OK(kiln_request_chat(&request));
  FAILS(attach(request, bytes, length), INPUT, "no message yet");
  OK(kiln_request_add(request, "user", "What is it?"));
  NULLS(attach(NULL, bytes, length));
  NULLS(attach(request, NULL, length));
  OK(attach(request, bytes, length));
  memset(bytes, 0, length);
  OK(kiln_request_set(request, "temperature", "0"));
  OK(kiln_request_set(request, "max_tokens", "8"));
  *heard = (Heard){0};
  kiln_status status = kiln_generate(model, request, hear, heard, &finish);
  kiln_request_free(request);
  return status;
}

static void pictures_and_sound(void) {
  Heard a, b;
  bool supports;
  kiln_model *model = load(media_path("gemma4-audio.gguf"), "1024");
  OK(kiln_model_supports_images(model, &supports));
  CHECK(supports);
  OK(kiln_model_supports_audio(model, &supports));
  CHECK(supports);
  NULLS(kiln_model_supports_images(NULL, &supports));
  NULLS(kiln_model_supports_audio(model, NULL));
  OK(ask_about(model, kiln_request_add_image, "a.png", &a));
  OK(ask_about(model, kiln_request_add_audio, "short.wav", &b));
  CHECK(strcmp(a.text, b.text) != 0);
  FAILS(ask_about(model, kiln_request_add_image, "short.wav", &b), INPUT, "not a picture");
  kiln_model_free(model);

  kiln_builder *builder;
  OK(kiln_builder_new(media_path("gemma4-audio.gguf"), &builder));
  OK(kiln_builder_set(builder, "device", "cpu"));
  OK(kiln_builder_set(builder, "use_mmproj", "false"));
  OK(kiln_builder_set(builder, "use_draft_head", "false"));
  OK(kiln_model_load(builder, &model));
  OK(kiln_model_supports_images(model, &supports));
  CHECK(!supports);
  FAILS(ask_about(model, kiln_request_add_image, "a.png", &a), INPUT, "`mmproj`");
  kiln_model_free(model);
  OK(kiln_builder_set(builder, "mmproj", "missing.gguf"));
  FAILS(kiln_model_load(builder, &model), IO, "missing.gguf");
  OK(kiln_builder_set(builder, "image_max_tokens", "0"));
  FAILS(kiln_model_load(builder, &model), INPUT, "image_max_tokens cannot be 0");
  kiln_builder_free(builder);
}

int main(int argc, char **argv) {
  CHECK(argc == 3 && *kiln_last_error() == 0);
  loading(argv[1], argv[0]);
  generating(argv[1]);
  tokens_and_vectors(argv[1], argv[2]);
  adapters_speculation_and_caches(argv[1], argv[2]);
  replies(argv[1]);
  tools(argv[1]);
  ranking(argv[2]);
  pictures_and_sound();
  kiln_reply_free(NULL);
  kiln_builder_free(NULL);
  kiln_model_free(NULL);
  kiln_request_free(NULL);
  puts(kiln_version());
}
