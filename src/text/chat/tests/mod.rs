mod choice;
mod history;
mod media;
mod messages;
mod reasoning;
mod replies;

use serde_json::{Value, from_value, json};

use super::samples::*;
use super::*;
use crate::fixtures::{parsed, with_added, with_control};
use crate::sample::Grammars;
