// OpenAI's shapes, with the commonest of the fields that llama.cpp adds. They mean what they mean to
// `kiln serve`, and so do the others that it takes.

export interface ToolCall {
  id: string;
  type: "function";
  function: { name: string; arguments: string };
}

export interface ChatMessage {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content?: string | { type: "text"; text: string }[] | null;
  reasoning_content?: string;
  tool_calls?: ToolCall[];
  tool_call_id?: string;
  name?: string;
}

export interface Tool {
  type: "function";
  function: { name: string; description?: string; parameters?: object; strict?: boolean | null };
}

export type ResponseFormat =
  | { type: "text" | "json_object" }
  | {
      type: "json_schema";
      json_schema: { name?: string; schema: object; strict?: boolean | null };
    };

interface CommonParams {
  /** It is ignored, since there is one model. */
  model?: string;
  stream?: boolean | null;
  stream_options?: { include_usage?: boolean } | null;
  max_tokens?: number | null;
  n?: number | null;
  stop?: string | string[] | null;
  seed?: number | null;
  temperature?: number | null;
  top_k?: number | null;
  top_p?: number | null;
  min_p?: number | null;
  frequency_penalty?: number | null;
  presence_penalty?: number | null;
  repeat_penalty?: number | null;
  logit_bias?: Record<string, number> | null;
  ignore_eos?: boolean;
  cache_prompt?: boolean;
  response_format?: ResponseFormat;
  /** A grammar in GBNF. */
  grammar?: string;
}

export interface ChatCompletionParams extends CommonParams {
  messages: ChatMessage[];
  max_completion_tokens?: number | null;
  tools?: Tool[];
  tool_choice?: "none" | "auto" | "required" | { type: "function"; function: { name: string } };
  parallel_tool_calls?: boolean;
  reasoning_effort?: string | null;
  chat_template_kwargs?: Record<string, unknown>;
  logprobs?: boolean | null;
  top_logprobs?: number | null;
}

export interface CompletionParams extends CommonParams {
  prompt: string | string[] | number[] | number[][];
  suffix?: string | null;
  echo?: boolean | null;
  logprobs?: number | null;
}

export type FinishReason = "stop" | "length" | "tool_calls";

export interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  total_tokens: number;
  prompt_tokens_details: { cached_tokens: number };
}

export interface Timings {
  prompt_n: number;
  prompt_ms: number;
  prompt_per_second: number;
  predicted_n: number;
  predicted_ms: number;
  predicted_per_second: number;
}

interface Envelope<Choice> {
  id: string;
  created: number;
  model: string;
  choices: ({ index: number } & Choice)[];
  /** In a stream, only the last chunk has it, and only with `stream_options.include_usage`. */
  usage?: Usage;
  timings?: Timings;
}

interface TokenLogprob {
  id: number;
  token: string;
  bytes: number[];
  logprob: number;
}

type ChatLogprobs = { content: (TokenLogprob & { top_logprobs: TokenLogprob[] })[] } | null;

export interface ChatCompletion
  extends Envelope<{
    message: ChatMessage & { role: "assistant"; content: string | null };
    finish_reason: FinishReason;
    logprobs: ChatLogprobs;
  }> {
  object: "chat.completion";
  usage: Usage;
  timings: Timings;
}

export interface ChatCompletionChunk
  extends Envelope<{
    delta: {
      role?: "assistant";
      content?: string;
      reasoning_content?: string;
      tool_calls?: {
        index: number;
        id?: string;
        type?: "function";
        function: { name?: string; arguments: string };
      }[];
    };
    finish_reason: FinishReason | null;
    logprobs: ChatLogprobs;
  }> {
  object: "chat.completion.chunk";
}

/** A whole reply, or a chunk of one. */
export interface Completion
  extends Envelope<{
    text: string;
    finish_reason: FinishReason | null;
    logprobs: {
      tokens: string[];
      text_offset: number[];
      token_logprobs: (number | null)[];
      top_logprobs: (Record<string, number> | null)[];
    } | null;
  }> {
  object: "text_completion";
}
