//! Templates that are chosen by name, for a model whose own is missing or broken. The names are
//! llama.cpp's. They only lay out turns, so Kiln writes tools and calls into the text.

use std::sync::LazyLock;

use serde_json::Value;

/// How a family lays out its turns. `{}` stands for a message's text, and `ROLE` for its role.
#[derive(Clone, Copy)]
struct Layout {
    /// What the prompt begins with.
    start: &'static str,
    /// What stands before a run of system and user messages, in families that make one turn of it.
    instruction: &'static str,
    /// The system's, the user's and the assistant's turn. A family without a system turn has an
    /// empty one, and gets that text in the user's.
    turns: [&'static str; 3],
    generation_prompt: &'static str,
    trims: bool,
}

const fn turns(turns: [&'static str; 3], generation_prompt: &'static str) -> Layout {
    Layout {
        start: "",
        instruction: "",
        turns,
        generation_prompt,
        trims: false,
    }
}

const fn uniform(turn: &'static str, generation_prompt: &'static str) -> Layout {
    turns([turn; 3], generation_prompt)
}

impl Layout {
    const fn after(self, start: &'static str) -> Self {
        Self { start, ..self }
    }

    const fn within(mut self, instruction: &'static str) -> Self {
        self.instruction = instruction;
        self
    }

    const fn trimmed(mut self) -> Self {
        self.trims = true;
        self
    }

    fn jinja(&self) -> String {
        let print = |text: &str| format!("{{{{ {} }}}}", Value::from(text));
        let content = match self.trims {
            true => "{{ message.content | trim }}",
            false => "{{ message.content }}",
        };
        let mut source = print(self.start) + "{% for message in messages %}";
        if !self.instruction.is_empty() {
            source += "{% if message.role != 'assistant' \
                       and (loop.first or loop.previtem.role == 'assistant') %}";
            source += &(print(self.instruction) + "{% endif %}");
        }
        for (role, turn) in ["system", "user", "assistant"].into_iter().zip(self.turns) {
            if let Some((before, after)) = turn.replace("ROLE", role).split_once("{}") {
                source += &format!("{{% if message.role == '{role}' %}}");
                source += &(print(before) + content + &print(after) + "{% endif %}");
            }
        }
        source += "{% endfor %}{% if add_generation_prompt %}";
        source + &print(self.generation_prompt) + "{% endif %}"
    }
}

#[rustfmt::skip]
const LAYOUTS: &[(&str, Layout)] = {
    const LLAMA2: Layout = turns(["<<SYS>>\n{}\n<</SYS>>\n\n", "{} [/INST]", "{}</s>"], "");
    const GRANITE: Layout = uniform(
        "<|start_of_role|>ROLE<|end_of_role|>{}<|end_of_text|>\n",
        "<|start_of_role|>assistant<|end_of_role|>");
    const BAILING: [&str; 3] =
        ["<role>SYSTEM</role>{}", "<role>HUMAN</role>{}", "<role>ASSISTANT</role>{}"];
    const EXAONE: Layout = turns(
        ["[|system|]{}[|endofturn|]\n", "[|user|]{}\n", "[|assistant|]{}[|endofturn|]\n"],
        "[|assistant|]").trimmed();
    &[
        ("bailing", turns(BAILING, "<role>ASSISTANT</role>")),
        ("bailing-think", turns(BAILING, "<role>ASSISTANT</role><think>")),
        ("bailing2", turns(
            ["<role>SYSTEM</role>{}<|role_end|>", "<role>HUMAN</role>{}<|role_end|>",
             "<role>ASSISTANT</role>{}<|role_end|>"], "<role>ASSISTANT</role>")),
        ("chatglm3", uniform("<|ROLE|>\n {}", "<|assistant|>").after("[gMASK]sop")),
        ("chatglm4", uniform("<|ROLE|>\n{}", "<|assistant|>\n").after("[gMASK]<sop>")),
        ("chatml", uniform("<|im_start|>ROLE\n{}<|im_end|>\n", "<|im_start|>assistant\n")),
        ("command-r", turns(
            ["<|START_OF_TURN_TOKEN|><|SYSTEM_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
             "<|START_OF_TURN_TOKEN|><|USER_TOKEN|>{}<|END_OF_TURN_TOKEN|>",
             "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>{}<|END_OF_TURN_TOKEN|>"],
            "<|START_OF_TURN_TOKEN|><|CHATBOT_TOKEN|>").trimmed()),
        ("deepseek", turns(
            ["{}", "### Instruction:\n{}\n", "### Response:\n{}\n<|EOT|>\n"], "### Response:\n")),
        ("deepseek-ocr", uniform("{}", "")),
        ("deepseek2", turns(
            ["{}\n\n", "User: {}\n\n", "Assistant: {}<｜end▁of▁sentence｜>"], "Assistant:")),
        ("deepseek3", turns(
            ["{}\n\n", "<｜User｜>{}", "<｜Assistant｜>{}<｜end▁of▁sentence｜>"], "<｜Assistant｜>")),
        ("exaone-moe", uniform("<|ROLE|>\n{}<|endofturn|>\n", "<|assistant|>\n").trimmed()),
        ("exaone3", EXAONE),
        ("exaone4", EXAONE),
        ("falcon3", uniform("<|ROLE|>\n{}\n", "<|assistant|>\n")),
        ("gemma", turns(
            ["", "<start_of_turn>user\n{}<end_of_turn>\n",
             "<start_of_turn>model\n{}<end_of_turn>\n"], "<start_of_turn>model\n").trimmed()),
        ("gigachat", turns(
            ["{}<|message_sep|>",
             "user<|role_sep|>{}<|message_sep|>available functions<|role_sep|>[]<|message_sep|>",
             "assistant<|role_sep|>{}<|message_sep|>"], "assistant<|role_sep|>").after("<s>")),
        ("glmedge", uniform("<|ROLE|>\n{}", "<|assistant|>")),
        ("gpt-oss", turns(
            ["<|start|>system<|message|>{}<|end|>", "<|start|>user<|message|>{}<|end|>",
             "<|start|>assistant<|channel|>final<|message|>{}<|end|>"], "<|start|>assistant")),
        ("granite", GRANITE),
        ("granite-4.0", GRANITE),
        ("granite-4.1", GRANITE),
        ("grok-2", turns(
            ["System: {}<|separator|>\n\n", "Human: {}<|separator|>\n\n",
             "Assistant: {}<|separator|>\n\n"], "Assistant:").trimmed()),
        ("hunyuan-dense", turns(
            ["{}<｜hy_place▁holder▁no▁3｜>", "<｜hy_User｜>{}",
             "<｜hy_Assistant｜>{}<｜hy_place▁holder▁no▁2｜>"], "<｜hy_Assistant｜>")),
        ("hunyuan-moe", turns(
            ["<|startoftext|>{}<|extra_4|>", "<|startoftext|>{}<|extra_0|>", "{}<|eos|>"], "")),
        ("hunyuan-vl", turns(
            ["{}<｜hy_place▁holder▁no▁3｜>", "{}<｜hy_User｜>", "{}<｜hy_Assistant｜>"], "")
            .after("<｜hy_begin▁of▁sentence｜>")),
        ("kimi-k2", uniform(
            "<|im_ROLE|>ROLE<|im_middle|>{}<|im_end|>", "<|im_assistant|>assistant<|im_middle|>")),
        ("llama2", turns(["{}\n", "{} [/INST]", "{}</s>"], "").within("[INST] ")),
        ("llama2-sys", LLAMA2.within("[INST] ")),
        ("llama2-sys-bos", LLAMA2.within("<s>[INST] ")),
        ("llama2-sys-strip", LLAMA2.within("[INST] ").trimmed()),
        ("llama3", uniform(
            "<|start_header_id|>ROLE<|end_header_id|>\n\n{}<|eot_id|>",
            "<|start_header_id|>assistant<|end_header_id|>\n\n").trimmed()),
        ("llama4", uniform(
            "<|header_start|>ROLE<|header_end|>\n\n{}<|eot|>",
            "<|header_start|>assistant<|header_end|>\n\n").trimmed()),
        ("megrez", uniform(
            "<|role_start|>ROLE<|role_end|>{}<|turn_end|>", "<|role_start|>assistant<|role_end|>")),
        ("minicpm", turns(["{}", "<用户>{}<AI>", "{}"], "").trimmed()),
        ("mistral-v1", turns(["{}\n\n", "{} [/INST]", " {}</s>"], "").within(" [INST] ")),
        ("mistral-v3", turns(["{}\n\n", "{}[/INST]", " {}</s>"], "").within("[INST] ")),
        ("mistral-v3-tekken", turns(["{}\n\n", "{}[/INST]", "{}</s>"], "").within("[INST]")),
        ("mistral-v7", turns(
            ["[SYSTEM_PROMPT] {}[/SYSTEM_PROMPT]", "[INST] {}[/INST]", " {}</s>"], "")),
        ("mistral-v7-tekken", turns(
            ["[SYSTEM_PROMPT]{}[/SYSTEM_PROMPT]", "[INST]{}[/INST]", "{}</s>"], "")),
        ("monarch", uniform("<s>ROLE\n{}</s>\n", "<s>assistant\n")),
        ("openchat", turns(
            ["{}<|end_of_turn|>", "GPT4 Correct User: {}<|end_of_turn|>",
             "GPT4 Correct Assistant: {}<|end_of_turn|>"], "GPT4 Correct Assistant:")),
        ("orion", turns(["", "Human: {}\n\nAssistant: </s>", "{}</s>"], "")),
        ("pangu-embedded", turns(
            ["[unused9]系统：{}[unused10]", "[unused9]用户：{}[unused10]",
             "[unused9]助手：{}[unused10]"], "[unused9]助手：")),
        ("phi3", uniform("<|ROLE|>\n{}<|end|>\n", "<|assistant|>\n")),
        ("phi4", uniform(
            "<|im_start|>ROLE<|im_sep|>{}<|im_end|>", "<|im_start|>assistant<|im_sep|>")),
        ("rwkv-world", turns(
            ["System: {}\n\n", "User: {}\n\n", "Assistant: {}\n\n"], "Assistant:").trimmed()),
        ("seed_oss", uniform("<seed:bos>ROLE\n{}<seed:eos>", "<seed:bos>assistant\n")),
        ("smolvlm", turns(
            ["{}\n\n", "User: {}<end_of_utterance>\n", "Assistant: {}<end_of_utterance>\n"],
            "Assistant:").after("<|im_start|>")),
        ("solar-open", uniform("<|begin|>ROLE<|content|>{}<|end|>", "<|begin|>assistant")),
        ("vicuna", turns(["{}\n\n", "USER: {}\n", "ASSISTANT: {}</s>\n"], "ASSISTANT:")),
        ("vicuna-orca", turns(["SYSTEM: {}\n", "USER: {}\n", "ASSISTANT: {}</s>\n"], "ASSISTANT:")),
        ("yandex", turns(["", " Пользователь: {}\n\n", " Ассистент: {}\n\n"], " Ассистент:[SEP]")),
        ("zephyr", uniform("<|ROLE|>\n{}<|endoftext|>\n", "<|assistant|>\n")),
    ]
};

pub fn names() -> impl Iterator<Item = &'static str> {
    LAYOUTS.iter().map(|(name, _)| *name)
}

pub fn source(name: &str) -> Option<&'static str> {
    static SOURCES: LazyLock<Vec<String>> =
        LazyLock::new(|| LAYOUTS.iter().map(|(_, layout)| layout.jinja()).collect());
    Some(&SOURCES[names().position(|known| known == name)?])
}
