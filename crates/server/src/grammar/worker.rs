//! A worker's life: it compiles one grammar, and makes masks until the server closes its socket.

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use octavo_protocol::{TokenId, TokenMask};
use octavo_text::{Constraint, GrammarError, Grammars};
use serde_bytes::ByteBuf;

use super::message::{self, Question, Reply};
use super::meter;
use crate::masks::allows;

/// The step is running meanwhile, so a hard grammar forgoes further drafts rather than make all its masks late.
const TIME_FOR_DRAFTS: Duration = Duration::from_millis(1);

pub(super) fn serve(grammars: &Result<Grammars, GrammarError>, mut socket: &UnixStream) -> io::Result<()> {
    let mut questions = BufReader::new(socket);
    let mut constraint = None;
    loop {
        let question = message::read(&mut questions)?;
        let masks = meter::run(|| match question {
            Question::Compile { json, search_time } => {
                let grammar = serde_json::from_str(&json).map_err(|_| "is nested too deeply; use `$ref`")?;
                let grammars = grammars.as_ref().map_err(ToString::to_string)?;
                let compiled = grammars.compile(grammar, &|| meter::elapsed() >= search_time);
                compiled.and_then(|it| masks_after(constraint.insert(it), &[], &[])).map_err(|error| error.to_string())
            }
            Question::Masks { tokens, drafts } => {
                let constraint = constraint.as_mut().ok_or("no grammar has been compiled")?;
                masks_after(constraint, &tokens, &drafts).map_err(|error| error.to_string())
            }
        });
        let reply: Reply =
            masks.map(|masks| masks.iter().map(|mask| ByteBuf::from(bytemuck::cast_slice::<_, u8>(mask))).collect());
        socket.write_all(&message::frame(&reply))?;
    }
}

fn masks_after(
    constraint: &mut Constraint,
    tokens: &[TokenId],
    drafts: &[TokenId],
) -> Result<Vec<TokenMask>, GrammarError> {
    let started = Instant::now();
    tokens.iter().try_for_each(|&token| constraint.accept(token))?;
    let mut masks = vec![constraint.mask()?];
    let mut ahead = None;
    for (index, &draft) in drafts.iter().enumerate() {
        if !allows(&masks[index], draft) || started.elapsed() > TIME_FOR_DRAFTS {
            break;
        }
        let ahead = ahead.get_or_insert_with(|| constraint.clone());
        // A draft that leads nowhere is a fault only if it is sampled.
        let Ok(mask) = ahead.accept(draft).and_then(|()| ahead.mask()) else { break };
        masks.push(mask);
    }
    Ok(masks)
}
