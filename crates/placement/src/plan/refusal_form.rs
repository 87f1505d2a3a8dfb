//! The serialized form of a refusal. It includes the kind and the message, so that an older reader
//! can still report a reason that it does not know.

use pinfold_topo_model::ErrorKind;
use pinfold_topo_model::wire::IfKnown;
use serde::{Deserialize, Serialize};

use crate::{Reason, Refusal, Suggestion};

#[derive(Serialize, Deserialize)]
#[serde(rename = "Refusal", expecting = "a refusal")]
pub(super) struct RefusalForm {
    kind: ErrorKind,
    message: String,
    reason: IfKnown<Box<Reason>>,
    suggestions: Vec<IfKnown<Suggestion>>,
}

impl From<Refusal> for RefusalForm {
    fn from(refusal: Refusal) -> Self {
        Self {
            kind: refusal.kind(),
            message: refusal.to_string(),
            reason: IfKnown::Known(refusal.reason),
            suggestions: Vec::from_iter(refusal.suggestions.into_iter().map(IfKnown::Known)),
        }
    }
}

impl From<RefusalForm> for Refusal {
    fn from(form: RefusalForm) -> Self {
        let (kind, message) = (form.kind, form.message);
        let unknown = || Box::new(Reason::Unknown { kind, message });
        let suggestions = form.suggestions.into_iter().filter_map(IfKnown::known);
        Self {
            reason: form.reason.known().unwrap_or_else(unknown),
            suggestions: suggestions.collect(),
        }
    }
}
