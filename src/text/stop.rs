//! Ends a stream of text where a stop string begins.

#[derive(Clone, Default)]
pub struct StopStrings {
    stops: Vec<String>,
    /// The end of the text so far, which may yet turn out to begin a stop string.
    held: String,
    met: Option<usize>,
}

impl StopStrings {
    pub fn add(&mut self, stops: &[String]) {
        (self.stops).extend(stops.iter().filter(|stop| !stop.is_empty()).cloned());
    }

    pub fn is_empty(&self) -> bool {
        self.stops.is_empty()
    }

    /// Adds `piece`, and returns the text that is now known to come before any stop string.
    pub fn push(&mut self, piece: &str) -> String {
        if self.met.is_some() {
            return String::new();
        }
        self.held += piece;
        let stops = self.stops.iter().enumerate();
        let found = stops.filter_map(|(index, stop)| Some((self.held.find(stop)?, index)));
        if let Some((at, index)) = found.min() {
            self.met = Some(index);
            self.held.truncate(at);
            return self.release();
        }
        let may_stop = |&at: &usize| self.stops.iter().any(|s| s.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(may_stop);
        self.held.drain(..safe.unwrap_or(self.held.len())).collect()
    }

    /// The index of the stop string that is a control token's spelling.
    pub fn spelt_by(&self, spelling: &[u8]) -> Option<usize> {
        (self.stops.iter()).position(|stop| stop.as_bytes() == spelling)
    }

    /// Ends the text at the stop string with this index, unless another has ended it.
    pub fn meet(&mut self, index: usize) {
        self.met.get_or_insert(index);
    }

    pub fn met(&self) -> Option<&str> {
        self.met.map(|index| &*self.stops[index])
    }

    /// Returns the text that was held back and did not become a stop string.
    pub fn release(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[test]
fn the_text_ends_at_the_first_stop_string_however_it_is_cut() {
    let stops = ["own fox".into(), String::new(), "é!".into()];
    for (text, expected) in [("brown fox é!", "br"), ("brown é own fo", "brown é own fo")] {
        for (cut, _) in text.char_indices() {
            let mut filter = StopStrings::default();
            filter.add(&stops);
            let streamed = filter.push(&text[..cut]) + &filter.push(&text[cut..]);
            assert_eq!(streamed + &filter.release(), expected);
        }
    }
}
