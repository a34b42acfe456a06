/* Kiln runs GGUF language models on any GPU, or on the CPU. Generated from capi/src.
 *
 * - A call that can fail returns a kiln_status, and kiln_last_error() then says why.
 * - Strings are UTF-8 and end with a NUL. Kiln copies what it keeps.
 * - A null pointer is an error, apart from `user`, a buffer with no capacity, and what is freed.
 * - Any other pointer has to be valid, and a handle must not be in use when it is freed.
 * - Any number of threads may use a handle at once through pointers to const.
 * - Later versions may add values to every enum. */

#ifndef KILN_H
#define KILN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How a call went.
typedef enum kiln_status {
  KILN_STATUS_OK = 0,
  // An argument is wrong, or the model is not made for this kind of request.
  KILN_STATUS_INPUT = 1,
  // A prompt or a text has more tokens than the context holds.
  KILN_STATUS_TOO_LONG = 2,
  // A file cannot be read or written.
  KILN_STATUS_IO = 3,
  // The file is damaged, is not a model, or needs something that Kiln lacks.
  KILN_STATUS_MODEL = 4,
  // A device is missing, has too little memory, or has failed.
  KILN_STATUS_DEVICE = 5,
  // Hugging Face cannot be reached, or refused.
  KILN_STATUS_DOWNLOAD = 6,
  // The buffer is too small. The length that the result needs has been written.
  KILN_STATUS_CAPACITY = 7,
  // A fault in Kiln itself.
  KILN_STATUS_INTERNAL = 8,
} kiln_status;

// What a piece of a reply is part of.
typedef enum kiln_piece {
  KILN_PIECE_TEXT = 0,
  // What a reasoning model thinks before it answers.
  KILN_PIECE_REASONING = 1,
} kiln_piece;

// Why a reply ended. Only a complete one is sure to fit its constraint.
typedef enum kiln_finish {
  KILN_FINISH_COMPLETE = 0,
  // It wrote a stop text.
  KILN_FINISH_STOP = 1,
  KILN_FINISH_MAX_TOKENS = 2,
  KILN_FINISH_CONTEXT_FULL = 3,
  KILN_FINISH_CANCELLED = 4,
} kiln_finish;

// How a model is to be loaded.
typedef struct kiln_builder kiln_builder;

// A loaded model. Requests that overlap in time are computed together.
typedef struct kiln_model kiln_model;

// A prompt, and how to answer it. It can be used again, and a chat can grow in between.
// Any threads may use and change it at once.
typedef struct kiln_request kiln_request;

// Receives a token's text, or more where some had to be held back: `length` bytes of whole
// characters and then a NUL, valid during the call. Returning false cancels the reply.
// It must not throw or jump out.
typedef bool (*kiln_callback)(void *user, enum kiln_piece piece, const char *text, size_t length);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// `name` is a GGUF file, a plan, a safetensors folder, a name in Ollama's store, or
// owner/repo[:QUANT] on Hugging Face.
enum kiln_status kiln_builder_new(const char *name, struct kiln_builder **builder);

// Sets an option:
//
//   device          auto, cpu, gpu or gpu:N
//   threads         by default, one for each core
//   context         in tokens; by default the trained length, up to 32768
//   gpu_layers      how many of the last layers go to the GPU
//   parallel        the most replies computed at once; by default 8
//   embeddings      true lets a model that generates text embed it too
//   pooling         mean, cls or last, in place of the model's
//   chat_template   Jinja, in place of the model's
enum kiln_status kiln_builder_set(struct kiln_builder *builder,
                                  const char *name,
                                  const char *value);

// Frees a builder. Its models stay.
void kiln_builder_free(struct kiln_builder *builder);

// Finds, compiles and loads a model.
enum kiln_status kiln_model_load(const struct kiln_builder *builder, struct kiln_model **model);

// Unloads a model.
void kiln_model_free(struct kiln_model *model);

// The most tokens of a prompt and its reply together.
enum kiln_status kiln_model_context(const struct kiln_model *model, size_t *tokens);

// The tokens of a text, with those that the model puts around it.
enum kiln_status kiln_tokenize(const struct kiln_model *model,
                               const char *input,
                               uint32_t *tokens,
                               size_t capacity,
                               size_t *length);

// The text of `count` tokens. It ends with a NUL, which `length` includes.
enum kiln_status kiln_detokenize(const struct kiln_model *model,
                                 const uint32_t *tokens,
                                 size_t count,
                                 char *output,
                                 size_t capacity,
                                 size_t *length);

// The embedding of a text, scaled so that a dot product is a cosine.
enum kiln_status kiln_embed(const struct kiln_model *model,
                            const char *input,
                            float *vector,
                            size_t capacity,
                            size_t *length);

// A conversation with no messages yet, for the model's chat template.
enum kiln_status kiln_request_chat(struct kiln_request **request);

// A text to continue as it is. It may spell control tokens, so put users' words into a chat.
enum kiln_status kiln_request_text(const char *prompt, struct kiln_request **request);

// Appends a message to a chat. The role is system, user or assistant.
enum kiln_status kiln_request_add(struct kiln_request *request,
                                  const char *role,
                                  const char *content);

// Sets how it is answered. kiln_generate reports a wrong name or value.
//
//   max_tokens                    by default, to the end of the turn or of the context
//   stop                          a text that ends the reply; each call adds one
//   json_schema, grammar, regex   what the answer must fit; a grammar is GBNF
//   reasoning                     true or false, if the chat template has the choice
//   temperature, seed, top_k...   the sampler's settings, named as in llama.cpp's requests
enum kiln_status kiln_request_set(struct kiln_request *request,
                                  const char *name,
                                  const char *value);

// Ends the replies to this request: those being written, and any that starts before its next
// kiln_request_add or kiln_request_set.
enum kiln_status kiln_request_cancel(const struct kiln_request *request);

// Frees a request.
void kiln_request_free(struct kiln_request *request);

// Writes a reply, and passes each piece to `callback`, on this thread and with `user`.
enum kiln_status kiln_generate(const struct kiln_model *model,
                               const struct kiln_request *request,
                               kiln_callback callback,
                               void *user,
                               enum kiln_finish *finish);

// One line with the cause of this thread's last failure, and a remedy; empty before any.
// It is valid until the next one.
const char *kiln_last_error(void);

// Such as "0.1.0".
const char *kiln_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KILN_H */
