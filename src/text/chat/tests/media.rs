//! Where a picture goes in the prompts of templates that know media, and of those that do not.

use std::sync::Arc;

use kiln_base::media::{Media, MediaKind};
use kiln_base::{Cause, Result};

use crate::{
    Attachment, ChatTemplate, Conversation, MediaLayouts, MediaPiece, Message, TextOnly, Tokenizer,
    fixtures,
};

const TYPED: &str = "{% for m in messages %}{{ m.role }}{% if m.content is string %}: {{ m.content }}\
    {% else %}={% for p in m.content %}{{ p.text if p.type == 'text' else '<pic>' }}{% endfor %}\
    {% endif %};{% endfor %}";
const PLAIN: &str = "{% for m in messages %}{{ m.role + ': ' + m.content }};{% endfor %}";

/// Lays a picture out as its bytes, between a control token and a bracket.
struct Spelt;

impl MediaLayouts for Spelt {
    fn placeholder(&self, _: MediaKind) -> Result<&str> {
        Ok("<pic>")
    }

    fn layout(&self, media: &Media) -> Result<Vec<MediaPiece>> {
        let name = String::from_utf8_lossy(&media.bytes);
        Ok(vec![MediaPiece::Marker(format!("<|open|>{name}]"))])
    }
}

fn message(role: &str, text: &str, places: &[(usize, &str)]) -> Message {
    let attachment = |&(at, name): &(usize, &str)| Attachment {
        at,
        media: Media::new(MediaKind::Image, name.as_bytes()),
    };
    Message {
        media: places.iter().map(attachment).collect(),
        ..Message::new(role, text)
    }
}

fn prompt(
    template: Result<ChatTemplate>,
    messages: &[Message],
    layouts: &dyn MediaLayouts,
) -> Result<String> {
    let tokenizer: Arc<Tokenizer> = fixtures::with_control(&["<|open|>"]).into();
    let chat = Conversation {
        messages: messages.into(),
        ..Conversation::default()
    };
    let tokens = template?.prepare_with(&tokenizer, &chat, layouts)?.tokens;
    tokenizer.decode(tokenizer.without_added_bos(&tokens))
}

#[test]
fn a_template_that_knows_parts_gets_them_and_any_other_gets_text() {
    let chat = [
        message("user", "ab", &[(0, "1"), (1, "2")]),
        message("assistant", "c", &[]),
        message("user", "", &[(0, "3")]),
    ];
    let typed = prompt(ChatTemplate::new(TYPED), &chat, &Spelt).unwrap();
    assert_eq!(
        typed,
        "user=<|open|>1]a<|open|>2]b;assistant: c;user=<|open|>3];"
    );
    let plain = "user: <|open|>1]a<|open|>2]b;assistant: c;user: <|open|>3];";
    assert_eq!(
        prompt(ChatTemplate::new(PLAIN), &chat, &Spelt).unwrap(),
        plain
    );
    let go = ChatTemplate::go("{{ range .Messages }}{{ .Role }}: {{ .Content }};{{ end }}");
    assert_eq!(prompt(go, &chat, &Spelt).unwrap(), plain);
}

#[test]
fn a_placeholder_in_the_user_s_text_takes_no_picture() {
    let chat = [message("user", "<pic> or ", &[(9, "1")])];
    let text = prompt(ChatTemplate::new(TYPED), &chat, &Spelt).unwrap();
    assert_eq!(text, "user: <pic> or <|open|>1];");
}

#[test]
fn a_picture_is_never_lost_in_silence() {
    let chat = [message("user", "a", &[(0, "1")])];
    let error = prompt(ChatTemplate::new(PLAIN), &chat, &TextOnly).unwrap_err();
    assert!(matches!(error.cause(), Some(Cause::NoProjector { .. })));
    let error = prompt(ChatTemplate::go("{{ .System }}"), &chat, &Spelt).unwrap_err();
    assert!(error.to_string().contains("leaves out"), "{error}");

    let chat = [message("user", "a", &[]), message("tool", "b", &[(1, "1")])];
    let text = prompt(ChatTemplate::new(PLAIN), &chat, &TextOnly).unwrap();
    assert!(text.contains("[image omitted"), "{text}");
}
