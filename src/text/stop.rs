//! Ends a stream of text where a stop string begins.

pub struct StopStrings<'a> {
    stops: Vec<&'a str>,
    /// The end of the text so far, which may yet turn out to begin a stop string.
    held: String,
    is_stopped: bool,
}

impl<'a> StopStrings<'a> {
    pub fn new(stops: &'a [String]) -> Self {
        let stops = stops.iter().map(String::as_str);
        Self {
            stops: stops.filter(|stop| !stop.is_empty()).collect(),
            held: String::new(),
            is_stopped: false,
        }
    }

    /// The text that is now known to come before any stop string.
    pub fn push(&mut self, piece: &str) -> String {
        if self.is_stopped {
            return String::new();
        }
        self.held += piece;
        if let Some(at) = self.stops.iter().filter_map(|s| self.held.find(s)).min() {
            self.is_stopped = true;
            self.held.truncate(at);
            return std::mem::take(&mut self.held);
        }
        let may_stop = |&at: &usize| self.stops.iter().any(|s| s.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_stop);
        self.held.drain(..safe.unwrap_or(self.held.len())).collect()
    }

    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    /// What was held back in vain.
    pub fn finish(self) -> String {
        self.held
    }
}

#[test]
fn the_text_ends_at_the_first_stop_string_however_it_is_cut() {
    let stops = ["own fox".into(), String::new(), "é!".into()];
    for (text, expected) in [("brown fox é!", "br"), ("brown é own fo", "brown é own fo")] {
        for (cut, _) in text.char_indices() {
            let mut filter = StopStrings::new(&stops);
            let streamed = filter.push(&text[..cut]) + &filter.push(&text[cut..]);
            assert_eq!(streamed + &filter.finish(), expected);
        }
    }
}
