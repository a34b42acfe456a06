/* Kiln runs GGUF language models on any GPU, or on the CPU. Generated from capi/src.
 *
 * - A call that can fail returns a kiln_status, and kiln_last_error() then says why.
 * - Strings are UTF-8 and end with a NUL. Kiln copies what it keeps.
 * - A null pointer is an error, apart from `user`, a buffer with no capacity, an empty array, and
 *   what is freed.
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

// A finished reply, from kiln_generate_reply.
typedef struct kiln_reply kiln_reply;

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
//   draft_model     a smaller model with the same vocabulary, for speculative decoding
//   use_draft_head  false neither downloads nor uses the model's own head for that
//   prompt_lookup   true speculates with drafts that are copied from earlier in the context
//   cache_type_k    how the KV cache stores keys: f16 (the default), q8_0 or q4_0
//   cache_type_v    the same for values
//
// and for pictures and sound:
//
//   mmproj            the projector's file; by default the one stored with the model, or beside it
//   use_mmproj        false neither downloads nor uses a projector
//   image_max_tokens  a picture is scaled down to at most this many tokens
enum kiln_status kiln_builder_set(struct kiln_builder *builder,
                                  const char *name,
                                  const char *value);

// Adds a LoRA adapter from a GGUF file. A scale of 1 applies it as it was trained.
// kiln_model_load reports a wrong file or scale.
enum kiln_status kiln_builder_add_lora(struct kiln_builder *builder, const char *path, float scale);

// Frees a builder. Its models stay.
void kiln_builder_free(struct kiln_builder *builder);

// Finds, compiles and loads a model.
enum kiln_status kiln_model_load(const struct kiln_builder *builder, struct kiln_model **model);

// Unloads a model.
void kiln_model_free(struct kiln_model *model);

// The most tokens of a prompt and its reply together.
enum kiln_status kiln_model_context(const struct kiln_model *model, size_t *tokens);

// Whether it reads pictures.
enum kiln_status kiln_model_supports_images(const struct kiln_model *model, bool *supports);

// Whether it reads sound.
enum kiln_status kiln_model_supports_audio(const struct kiln_model *model, bool *supports);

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

// A reranker's score for each of `count` documents, in their order. A higher score means that the
// document answers the query better.
enum kiln_status kiln_rank(const struct kiln_model *model,
                           const char *query,
                           const char *const *documents,
                           size_t count,
                           float *scores,
                           size_t capacity,
                           size_t *length);

// The tokens that were generated, without the one that ends a turn.
enum kiln_status kiln_reply_tokens(const struct kiln_reply *reply,
                                   uint32_t *tokens,
                                   size_t capacity,
                                   size_t *length);

// The natural logarithm of the model's own probability for each token, before the sampler or a
// constraint changes it. There are none unless the request set `logprobs`.
enum kiln_status kiln_reply_logprobs(const struct kiln_reply *reply,
                                     float *logprobs,
                                     size_t capacity,
                                     size_t *length);

// The likeliest tokens at position `index` of the reply and their log-probabilities, likeliest
// first. Each of the two buffers has room for `capacity` items.
enum kiln_status kiln_reply_top_logprobs(const struct kiln_reply *reply,
                                         size_t index,
                                         uint32_t *tokens,
                                         float *logprobs,
                                         size_t capacity,
                                         size_t *length);

// How many tool calls the reply makes.
enum kiln_status kiln_reply_tool_call_count(const struct kiln_reply *reply, size_t *count);

// One tool call. `arguments` is a JSON object, unless the reply was cut off inside it.
// The strings are valid until the reply is freed.
enum kiln_status kiln_reply_tool_call(const struct kiln_reply *reply,
                                      size_t index,
                                      const char **id,
                                      const char **name,
                                      const char **arguments);

// Frees a reply.
void kiln_reply_free(struct kiln_reply *reply);

// A conversation with no messages yet, for the model's chat template.
enum kiln_status kiln_request_chat(struct kiln_request **request);

// A text to continue as it is. It may spell control tokens, so put users' words into a chat.
enum kiln_status kiln_request_text(const char *prompt, struct kiln_request **request);

// Appends a message to a chat. The role is system, user or assistant.
enum kiln_status kiln_request_add(struct kiln_request *request,
                                  const char *role,
                                  const char *content);

// Attaches a picture to a chat's last message, before its text: the `length` bytes of a JPEG, PNG,
// WebP, GIF or BMP file. Generating reports a bad file, or a model that cannot see.
enum kiln_status kiln_request_add_image(struct kiln_request *request,
                                        const void *file,
                                        size_t length);

// The same for a sound: a WAV, MP3, FLAC or Ogg Vorbis file.
enum kiln_status kiln_request_add_audio(struct kiln_request *request,
                                        const void *file,
                                        size_t length);

// Appends a reply to a chat as the assistant's turn, with its reasoning and its tool calls.
enum kiln_status kiln_request_add_reply(struct kiln_request *request,
                                        const struct kiln_reply *reply);

// Appends the result of the tool call with this id to a chat.
enum kiln_status kiln_request_add_tool_result(struct kiln_request *request,
                                              const char *call_id,
                                              const char *result);

// Offers a chat a tool, in place of any earlier one of this name. `parameters` is the JSON schema
// of its arguments; generating reports a wrong one. Use kiln_generate_reply to get the calls.
enum kiln_status kiln_request_add_tool(struct kiln_request *request,
                                       const char *name,
                                       const char *description,
                                       const char *parameters);

// Sets how it is answered. kiln_generate reports a wrong name or value.
//
//   max_tokens                    by default, to the end of the turn or of the context
//   stop                          a text that ends the reply; each call adds one
//   json_schema, grammar, regex   what the answer must fit; a grammar is GBNF
//   reasoning                     true or false, if the chat template has the choice
//   require_tool                  true makes a chat's reply call at least one of its tools
//   logprobs                      keeps log-probabilities, with this many of the likeliest tokens
//   temperature, seed, top_k...   the sampler's settings, named as in llama.cpp's requests
enum kiln_status kiln_request_set(struct kiln_request *request,
                                  const char *name,
                                  const char *value);

// Ends the replies to this request: those being written, and any that starts before something
// is next added to it or set.
enum kiln_status kiln_request_cancel(const struct kiln_request *request);

// Frees a request.
void kiln_request_free(struct kiln_request *request);

// Writes a reply, and passes each piece to `callback`, on this thread and with `user`.
enum kiln_status kiln_generate(const struct kiln_model *model,
                               const struct kiln_request *request,
                               kiln_callback callback,
                               void *user,
                               enum kiln_finish *finish);

// Does what kiln_generate does, and keeps the reply, for its tokens, log-probabilities and tool
// calls. A cancelled reply holds what had been generated, which may be more than `callback` got.
enum kiln_status kiln_generate_reply(const struct kiln_model *model,
                                     const struct kiln_request *request,
                                     kiln_callback callback,
                                     void *user,
                                     enum kiln_finish *finish,
                                     struct kiln_reply **reply);

// One line with the cause of this thread's last failure, and a remedy; empty before any.
// It is valid until the next one.
const char *kiln_last_error(void);

// Such as "0.1.0".
const char *kiln_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KILN_H */
